"""A dataset's files behind one interface, read in place from a folder or an archive.

Nothing is ever unpacked under a name that an archive chose, so nothing can land outside a folder.
"""

import hashlib
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from secateur.settings import Settings
from secateur.spec.errors import InvalidDatasetError


class Tree(ABC):
    """A list of files, each addressed by its index in `names`."""

    names: list[str]
    """Relative, with forward slashes, in Unicode's composed form."""
    settings: Settings

    @abstractmethod
    def size(self, file: int) -> int: ...

    @abstractmethod
    def _read(self, file: int) -> bytes: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever any of the files does."""

    def read(self, file: int) -> bytes:
        """A file's bytes. Thread-safe."""
        try:
            check_file_size(self.names[file], self.size(file), self.settings)
            return self._read(file)
        except OSError as error:
            raise InvalidDatasetError(f"{self.names[file]} cannot be read: {error}") from None


class Folder(Tree):
    def __init__(self, root: Path, settings: Settings) -> None:
        self.root, self.settings = root.resolve(), settings
        found = []
        for path in self._walk(""):
            found.append((clean_name(path), path))
            check_file_count(len(found), settings)
        found.sort()
        self.names = [name for name, _ in found]
        self._respelt = {name: path for name, path in found if name != path}

    def _walk(self, prefix: str) -> Iterator[str]:
        with os.scandir(self.root / prefix) as entries:
            for entry in entries:
                path = prefix + entry.name
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(path + "/")
                elif entry.is_file(follow_symlinks=False):
                    yield path
                elif not is_clutter(path):
                    raise link_error(path)

    def _path(self, file: int) -> Path:
        name = self.names[file]
        return self.root / self._respelt.get(name, name)

    def size(self, file: int) -> int:
        return self._path(file).stat().st_size

    def _read(self, file: int) -> bytes:
        return self._path(file).read_bytes()

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(os.fsencode(self.root))
        for file, name in enumerate(self.names):
            status = self._path(file).stat()
            digest.update(f"{name}\0{status.st_size}\0{status.st_ctime_ns}\0".encode())
        return digest.hexdigest()


class LoneFile(Folder):
    """One file, without what else its folder holds."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._name = path.name
        super().__init__(path.parent, settings)

    def _walk(self, prefix: str) -> Iterator[str]:
        yield self._name


def clean_name(path: str) -> str:
    """Normalise a path from any system, and refuse one that leads outside the dataset."""
    name = path.replace("\\", "/")
    if not name.isascii():
        name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        name = unicodedata.normalize("NFC", name)
    parts = name.split("/")
    if ".." in parts or re.match(r"/|[A-Za-z]:/", name):
        raise InvalidDatasetError(
            f"the path {name!r} leads outside the dataset; pack it again with relative paths"
        )
    return "/".join(part for part in parts if part not in ("", "."))


_CLUTTER = re.compile(
    r"(^|/)(\.|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN)/|(thumbs\.db|desktop\.ini)$)",
    re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    """Whether a file is hidden, or was left behind by an operating system or a tool."""
    return _CLUTTER.search(name) is not None


def link_error(name: str) -> InvalidDatasetError:
    return InvalidDatasetError(
        f"{name!r} is a link or a special file; put the file itself in its place"
    )


def check_file_count(count: int, settings: Settings) -> None:
    if count > settings.max_dataset_files:
        raise InvalidDatasetError(
            f"the dataset has more than {settings.max_dataset_files:,} files; "
            "use fewer, or raise SECATEUR_MAX_DATASET_FILES"
        )


def check_dataset_size(size: int, settings: Settings) -> None:
    if size > settings.max_dataset_bytes:
        raise InvalidDatasetError(
            f"the dataset expands past {settings.max_dataset_bytes.human_readable()}; "
            "use a smaller one or a folder, or raise SECATEUR_MAX_DATASET_BYTES"
        )


def check_table_size(name: str, size: int, settings: Settings) -> None:
    if size > settings.max_table_bytes:
        raise InvalidDatasetError(
            f"{name} expands past {settings.max_table_bytes.human_readable()}, the limit for one "
            "table; give fewer rows, or raise SECATEUR_MAX_TABLE_BYTES"
        )


def check_file_size(name: str, size: int, settings: Settings) -> None:
    if size > settings.max_file_bytes:
        raise InvalidDatasetError(
            f"{name} expands past {settings.max_file_bytes.human_readable()}, the limit for one "
            "file; save images as separate files, or raise SECATEUR_MAX_FILE_BYTES"
        )
