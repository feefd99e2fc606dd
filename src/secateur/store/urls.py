"""The URLs that users may have the service call: those under a prefix that its operator lists."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import httpx
from obstore.exceptions import BaseError

from secateur.spec.errors import InvalidRequestError
from secateur.store.blobs import CHUNK, Bucket

_SILENCE_SECONDS = 60
_MAX_REDIRECTS = 10
WEB = ("http", "https")


def check(
    field: str, url: str, prefixes: Iterable[str], schemes: tuple[str, ...] = (*WEB, "s3")
) -> httpx.URL:
    """Give the URL as it will be called. Hosts, ports and a path's segments are compared whole."""
    try:
        host = (address := httpx.URL(url)).host
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidRequestError(f"{field}: this is no URL ({error})") from None
    if address.scheme not in schemes or not host:
        raise InvalidRequestError(
            f"{field}: start it with one of {', '.join(f'{s}://' for s in schemes)}"
        )
    # httpx has resolved the plain `..`. These are the forms that a server may resolve later.
    segments = address.path.replace("\\", "/").split("/")
    climbs = any(segment.partition(";")[0] == ".." for segment in segments)
    if climbs or not any(_place(address).startswith(_place(httpx.URL(p))) for p in prefixes):
        raise InvalidRequestError(
            f"{field}: {shown(address)} is under no prefix that the operator lists in "
            "SECATEUR_ALLOWED_URLS; ask for it to be added"
        )
    return address


def shown(address: httpx.URL) -> str:
    """Without the password and the query, which may hold a signature."""
    return f"{address.scheme}://{address.netloc.decode()}{address.path}"[:300]


def read(url: str, prefixes: Iterable[str]) -> Iterator[bytes]:
    """Stream a file, and follow only those redirects that are allowed themselves."""
    address = check("url", url, prefixes)
    try:
        yield from _read_s3(address) if address.scheme == "s3" else _read_web(address, prefixes)
    except (httpx.HTTPError, httpx.InvalidURL, BaseError, OSError, ValueError) as error:
        if isinstance(error, InvalidRequestError):
            raise
        # What S3 says of a fault names the operator's endpoint.
        reason = str(error) if isinstance(error, httpx.HTTPError) else "it is missing or closed"
        raise _unread(address, reason or type(error).__name__) from None


def _place(address: httpx.URL) -> str:
    path = address.raw_path.decode().partition("?")[0]
    return f"{address.scheme}://{address.netloc.decode()}{path.rstrip('/')}/"


def _read_s3(address: httpx.URL) -> Iterator[bytes]:
    response = Bucket(f"s3://{address.host}").store.get(address.path.removeprefix("/"))
    return map(bytes, response.stream(min_chunk_size=CHUNK))


def _read_web(address: httpx.URL, prefixes: Iterable[str]) -> Iterator[bytes]:
    with httpx.Client(timeout=_SILENCE_SECONDS, headers={"Accept-Encoding": "identity"}) as client:
        request = client.build_request("GET", address)
        for _ in range(_MAX_REDIRECTS):
            with closing(client.send(request, stream=True)) as response:
                if response.status_code == httpx.codes.OK:
                    yield from response.iter_raw()
                    return
            if response.next_request is None:
                raise _unread(address, f"its server answered {response.status_code}")
            request = response.next_request
            check("url: its redirect", str(request.url), prefixes, WEB)
    raise _unread(address, "its redirects do not end")


def _unread(address: httpx.URL, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"url: {shown(address)} could not be downloaded ({reason}); try again, or upload the file"
    )
