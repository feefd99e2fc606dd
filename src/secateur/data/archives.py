"""Zip and tar files, indexed once and then read at random."""

import hashlib
import lzma
import os
import shutil
import stat
import struct
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from secateur.data.tree import Tree, check_dataset_size, check_file_count, clean_name, link_error
from secateur.settings import GIB, Settings
from secateur.spec.errors import InvalidDatasetError

# Images hardly compress and arrays seldom pass 20 to 1. An archive that does far better is a bomb.
MAX_RATIO = 200
MAX_RATIO_FROM = GIB

_ARCHIVE_ERRORS = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError,
    NotImplementedError, OverflowError, ValueError,
)  # fmt: skip
_NO_CHECKSUM = -1
_MAX_TAR_HEADER = 2**20
_WRONG_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` and use the real file",
    b"<!doctype": "a web page; download the dataset itself",
    b"<html": "a web page; download the dataset itself",
    b"rar!": "a RAR archive; pack it as zip or tar",
    b"7z\xbc\xaf": "a 7-Zip archive; pack it as zip or tar",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file; save it as .xlsx or CSV",
    b"par1": "in Parquet; end its name in .parquet",
    b"pk": "a zip that is cut short or damaged; copy it again",
}
_UNKNOWN = (
    "not a zip, a tar or an .npz; pack the images and their labels in one, or end a table's name "
    "in .csv, .tsv, .jsonl, .json or .txt"
)


class Member(NamedTuple):
    """The position, size and encoding of one file in an archive."""

    offset: int
    stored: int
    size: int
    deflated: bool = False
    checksum: int = _NO_CHECKSUM
    spooled: bool = False


class _TarHeader(tarfile.TarInfo):
    """A header with a size limit: `tarfile` reads an extended header whole, however large."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.size > _MAX_TAR_HEADER and not header.isfile()):
            raise tarfile.TarError("a header has an impossible size")
        return header


class Archive(Tree):
    """A zip or tar. Members with no random access, as in a .tar.gz, go to one temporary file."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self.settings = path.resolve(), settings
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._count = self._expanded = 0
        try:
            members = dict(self._index())
        except _ARCHIVE_ERRORS as error:
            raise InvalidDatasetError(
                f"the archive is cut short, damaged or of an unknown kind ({error}); "
                "pack it again as an ordinary zip or tar. A gzipped table is named like .csv.gz"
            ) from None
        self.names = sorted(members)
        # An array takes a tenth of the memory of as many tuples.
        self._members = np.array([members[name] for name in self.names], dtype=np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.settings)

    def size(self, file: int) -> int:
        return Member(*self._members[file].tolist()).size

    def _read(self, file: int) -> bytes:
        member = Member(*self._members[file].tolist())
        data = _read_at(self._spool if member.spooled else self._file, member.offset, member.stored)
        try:
            if member.deflated:  # Bounded, because the stated size may be a lie.
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
        except zlib.error:
            data = b""
        if len(data) != member.size or member.checksum not in (_NO_CHECKSUM, zlib.crc32(data)):
            raise OSError("it is damaged in the archive")
        return data

    @cached_property
    def fingerprint(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def _index(self) -> Iterator[tuple[str, Member]]:
        head = self._file.read(512)
        self._file.seek(0)
        if head.startswith(b"MATLAB"):  # SVHN comes as bare files.
            yield "images.mat", Member(0, self._packed, self._packed)
        elif head.startswith(b"\x93NUMPY"):
            yield "x.npy", Member(0, self._packed, self._packed)
        elif head[257:262] == b"ustar":
            yield from self._index_tar(compressed=False)
        elif head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")):
            yield from self._index_tar(compressed=True)
        elif zipfile.is_zipfile(self._file):
            yield from self._index_zip()
        else:
            raise InvalidDatasetError(f"the file is {_identify(head)}")

    def _index_zip(self) -> Iterator[tuple[str, Member]]:
        with zipfile.ZipFile(self._file) as archive:
            entries = [(self._admit(_zip_name(e), e.file_size), e) for e in archive.infolist()]
            for name, entry in entries:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise link_error(name)
                if entry.flag_bits & 1:
                    raise InvalidDatasetError("the zip is encrypted; pack it with no password")
                if not entry.filename.endswith(("/", "\\")):
                    yield name, self._locate(archive, entry)

    def _locate(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Member:
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            with archive.open(entry) as stream:
                return self._copy(stream)
        # The data follows a local header of 30 bytes, a name and an extra field.
        lengths = struct.unpack("<26xHH", _read_at(self._file, entry.header_offset, 30))
        start = entry.header_offset + 30 + sum(lengths)
        deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        stored = min(entry.compress_size, self._packed)
        return Member(start, stored, entry.file_size, deflated, entry.CRC)

    def _index_tar(self, compressed: bool) -> Iterator[tuple[str, Member]]:
        with tarfile.open(fileobj=self._file, encoding="utf-8", tarinfo=_TarHeader) as archive:
            for entry in archive:
                name = self._admit(entry.name, entry.size)
                if entry.isdir():
                    continue
                if not entry.isfile():
                    raise link_error(name)
                if (compressed or entry.issparse()) and (stream := archive.extractfile(entry)):
                    yield name, self._copy(stream)
                else:
                    yield name, Member(entry.offset_data, entry.size, entry.size)
            # `tarfile` takes a file that stops between two members for a whole one.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("its end marker is missing")

    def _admit(self, path: str, size: int) -> str:
        """Count an entry against the limits, before any of it is read."""
        if size < 0:
            raise ValueError("a file has a negative size")
        self._count += 1
        self._expanded += size
        check_file_count(self._count, self.settings)
        check_dataset_size(self._expanded, self.settings)
        if self._expanded > max(MAX_RATIO_FROM, MAX_RATIO * self._packed):
            raise InvalidDatasetError(
                f"the archive expands past the limit of {MAX_RATIO} times its size; "
                "if it really is a dataset, pack it with no compression"
            )
        return clean_name(path)

    def _copy(self, stream: IO[bytes]) -> Member:
        start = self._spool.tell()
        shutil.copyfileobj(stream, self._spool)
        self._spool.flush()
        size = self._spool.tell() - start
        return Member(start, size, size, spooled=True)

    @cached_property
    def _packed(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @cached_property
    def _spool(self) -> IO[bytes]:
        spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, spool.close)
        return spool


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    data = os.pread(file.fileno(), size, offset)
    # One call gives at most 2 GiB.
    while len(data) < size and (
        more := os.pread(file.fileno(), size - len(data), offset + len(data))
    ):
        data += more
    return data


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """An entry's name, as UTF-8 if valid: many tools omit the flag, and `zipfile` reads CP437."""
    if not entry.flag_bits & 0x800:
        try:
            return entry.filename.encode("cp437").decode()
        except UnicodeError:
            pass
    return entry.filename


def _identify(head: bytes) -> str:
    if not head:
        return "empty; copy it again"
    start = head.lstrip().lower()
    known = (meaning for sign, meaning in _WRONG_FILES.items() if start.startswith(sign))
    return next(known, _UNKNOWN)
