"""Disk space: noticing that it has run out, and keeping enough in reserve to free some."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

MIB = 2**20
LEAST_FREE = 4 * MIB
"""A disk with less counts as full."""

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def ran_out(error: BaseException | None) -> bool:
    """Whether a full disk lies behind this error, whatever it has since been turned into."""
    if error is None:
        return False
    if isinstance(error, OSError) and error.errno:
        full = error.errno in _FULL
    else:  # libraries in C++ and Rust pass on the system's words, without its number
        full = any(os.strerror(number) in str(error) for number in _FULL[:2])
    return full or ran_out(error.__cause__ or error.__context__)


def check_room(folder: Path) -> None:
    """Raise `OSError` unless files can be written there."""
    try:
        if shutil.disk_usage(folder).free < LEAST_FREE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Only a write shows a quota, a lack of inodes or a disk that has become read-only.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def is_full(folder: Path) -> bool:
    try:
        check_room(folder)
    except OSError as error:
        return ran_out(error)
    return False


class Reserve:
    """A file of ballast, given up a slice at a time when the disk is full."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = min(16 * MIB, shutil.disk_usage(path.parent).total // 16)

    def refill(self) -> None:
        """Take the space back, once the disk can spare it."""
        with suppress(OSError), self.path.open("ab") as file:
            missing = self._size - file.tell()
            if 0 < missing < shutil.disk_usage(self.path.parent).free - 2 * LEAST_FREE:
                file.write(os.urandom(missing))  # zeros take no room where files are compressed

    def release(self, *, keep: float = 0) -> bool:
        """Free a slice, unless only the share `keep` is left. Says whether it did."""
        with suppress(OSError):
            if (held := self.path.stat().st_size) > keep * self._size:
                os.truncate(self.path, max(0, held - self._size // 32))
                return True
        return False
