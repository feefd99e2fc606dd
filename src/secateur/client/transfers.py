"""Files on their way to the server and back."""

import io
import secrets
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from secateur.client.answers import checked
from secateur.spec.service import FileInfo

OnBytes = Callable[[int, int], object]
"""A callback that takes the bytes transferred so far, and the total."""


class WatchedFile(io.BufferedReader):
    def __init__(self, path: Path, on_progress: OnBytes | None) -> None:
        super().__init__(io.FileIO(path))
        self._size, self._on_progress = path.stat().st_size, on_progress

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self._on_progress:
            self._on_progress(self.tell(), self._size)
        return chunk


@contextmanager
def as_file(path: str | Path | None, *, follow_links: bool = False) -> Iterator[str | Path | None]:
    """Yield a file as it is, or a folder as a temporary tar that a retry can send again."""
    if path is None or not Path(path).is_dir():
        yield path
        return
    folder = Path(path).resolve()
    with TemporaryDirectory() as scratch:
        packed = Path(scratch, f"{folder.name}.tar")
        with tarfile.open(
            packed, "w", format=tarfile.GNU_FORMAT, dereference=follow_links
        ) as archive:
            for entry in sorted(folder.iterdir()):
                archive.add(entry, entry.name)
        yield packed


@contextmanager
def replacing(target: Path) -> Iterator[io.BufferedRandom]:
    """A temporary file that atomically replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def fetch_rest(
    http: httpx.Client,
    url: str,
    file: io.BufferedRandom,
    info: FileInfo,
    on_progress: OnBytes | None,
) -> None:
    """Download the bytes that `file` still lacks, with a range request."""
    if file.tell() == info.size:
        return
    with http.stream("GET", url, headers={"Range": f"bytes={file.tell()}-"}) as response:
        if checked(response).status_code != 206:  # a proxy has dropped the range
            file.truncate(file.seek(0))
        for chunk in response.iter_bytes():
            file.write(chunk)
            if on_progress:
                on_progress(file.tell(), info.size)
