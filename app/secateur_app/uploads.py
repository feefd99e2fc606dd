"""Receiving an upload. The file streams to a spool on disk, and is hashed on the way."""

import hashlib
import io
import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool

from secateur.spec.errors import InvalidRequestError
from secateur.store import names
from secateur.store.blobs import CHUNK, storage_errors
from secateur.store.errors import StorageFullError, TooLargeError
from secateur.store.settings import ServiceSettings
from secateur_app.bodies import IDLE_SECONDS, chunks, declared_size, parse_json, read_json


@dataclass(frozen=True)
class SpooledFile:
    name: str
    path: Path
    sha256: str


@dataclass(frozen=True)
class Upload:
    options: dict[str, Any]
    file: SpooledFile | None = None


@asynccontextmanager
async def receive(request: Request, settings: ServiceSettings) -> AsyncIterator[Upload]:
    """Read `file` and `options` from a form, or options alone from JSON."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data":
        body = await read_json(request)
        wrapped = body.keys() == {"options"} and isinstance(body["options"], dict)
        yield Upload(body["options"] if wrapped else body)
        return
    form = _Form(parameters.get(b"boundary", b""), settings, declared_size(request))
    try:
        pending = bytearray()
        async for chunk in chunks(request, settings.max_upload_size, "SECATEUR_MAX_UPLOAD_SIZE"):
            pending += chunk
            if len(pending) >= CHUNK:
                await run_in_threadpool(form.write, bytes(pending))
                pending.clear()
        await run_in_threadpool(form.write, bytes(pending))
        yield form.finish()
    finally:
        form.discard()


def sweep_spool(settings: ServiceSettings) -> None:
    """Remove what an API that was killed in mid-upload left behind."""
    cutoff = time.time() - max(settings.abandoned_seconds, IDLE_SECONDS)
    for path in _spool(settings).glob("*"):
        with suppress(OSError):
            if path.stat().st_mtime < cutoff:
                path.unlink()


def _spool(settings: ServiceSettings) -> Path:
    return settings.home / "spool"


class _Form:
    """The state of the multipart parser's callbacks."""

    def __init__(self, boundary: bytes, settings: ServiceSettings, size: int) -> None:
        if not 0 < len(boundary) <= 200:
            raise InvalidRequestError(
                "Content-Type lacks a usable boundary; let your HTTP client set that header"
            )
        self._path = _spool(settings) / secrets.token_hex(16)
        with storage_errors():
            self._path.parent.mkdir(exist_ok=True)
            free = shutil.disk_usage(self._path.parent).free
        if free < size <= settings.max_upload_size:
            raise StorageFullError("the server's disk has no room for an upload of this size")
        self._options_limit = settings.max_json_size
        self._header, self._disposition, self._part = b"", b"", b""
        self._seen: set[bytes] = set()
        self._options = bytearray()
        self._file: io.BufferedWriter | None = None
        self._name, self._digest, self._ended = "", hashlib.sha256(), False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def write(self, data: bytes) -> None:
        try:
            with storage_errors():
                self._parser.write(data)
        except FormParserError as error:
            raise InvalidRequestError(f"the body is not a multipart form: {error}") from None

    def finish(self) -> Upload:
        if not self._ended:
            raise InvalidRequestError("the form ends before its last boundary; send it again")
        options = parse_json(bytes(self._options), "options") if self._options.strip() else {}
        if self._file is None:
            return Upload(options)
        return Upload(options, SpooledFile(self._name, self._path, self._digest.hexdigest()))

    def discard(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._path.unlink(missing_ok=True)

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def _on_header_end(self) -> None:
        self._header = b""

    def _on_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._part, self._disposition = parameters.get(b"name", b""), b""
        if self._part not in (b"file", b"options") or self._part in self._seen:
            raise InvalidRequestError(
                f"unexpected form field {self._part[:80].decode(errors='replace')!r}; "
                "send one `file`, and every option inside one `options` field, as JSON"
            )
        self._seen.add(self._part)
        if self._part == b"file":
            if b"filename" not in parameters:
                raise InvalidRequestError("file: this is text; with curl, write -F file=@PATH")
            self._name = names.of_file(parameters[b"filename"].decode(errors="replace"))
            self._file = self._path.open("wb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        piece = memoryview(data)[start:end]
        if self._file and self._part == b"file":
            self._file.write(piece)
            self._digest.update(piece)
        elif len(self._options) + len(piece) <= self._options_limit:
            self._options += piece
        else:
            raise TooLargeError(f"options: larger than the limit of {self._options_limit:,} bytes")

    def _on_end(self) -> None:
        self._ended = True
        if self._file:
            self._file.close()
