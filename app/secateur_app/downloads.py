"""Sending a stored file, from a folder or from S3 alike: streamed, with ranges and an ETag."""

import re
from itertools import chain
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from secateur.store.blob_gc import Blob
from secateur.store.blobs import Blobs
from secateur_app.problems import RefusedError

MEDIA_TYPE = "application/octet-stream"

_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")


def download(request: Request, blobs: Blobs, name: str, blob: Blob) -> Response:
    etag, size = f'"{blob["sha256"]}"', blob["size"]
    headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
    known = request.headers.get("if-none-match", "")
    if known.strip() == "*" or etag in known:
        return Response(status_code=304, headers=headers)

    span = None
    if request.headers.get("if-range", etag) == etag:
        span = _span(request.headers.get("range", ""), size)
    start, stop = span or (0, size)
    headers |= {
        "Accept-Ranges": "bytes",
        "Content-Length": str(stop - start),
        "Content-Disposition": _attachment(name),
        "X-Content-Type-Options": "nosniff",
    }
    if span:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    status = 206 if span else 200
    if request.method == "HEAD":
        return Response(None, status, headers, MEDIA_TYPE)
    body = blobs.read(blob["key"], start, stop)
    # Read before the status goes out, so that a store that is down gives a 503 and not half a 200.
    first = next(body, b"")
    return StreamingResponse(chain([first], body), status, headers, MEDIA_TYPE)


def _span(header: str, size: int) -> tuple[int, int] | None:
    """The one range asked for. HTTP lets a server ignore the header in any other form."""
    match = _RANGE.fullmatch(header.strip())
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    if first:
        start, stop = int(first), min(int(last) + 1, size) if last else size
    else:
        start, stop = max(size - int(last), 0), size
    if start >= stop:
        detail = f"Range: the file has {size} bytes"
        raise RefusedError(416, "range_not_satisfiable", detail, content_range=f"bytes */{size}")
    return start, stop


def _attachment(name: str) -> str:
    quoted = quote(name, safe="")
    return (
        f'attachment; filename="{name}"'
        if quoted == name
        else f"attachment; filename*=UTF-8''{quoted}"
    )
