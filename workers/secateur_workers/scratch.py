"""A job process's scratch folders, and noticing that something has cleaned them out."""

import multiprocessing.util
import os
import tempfile
from pathlib import Path

OUTPUT = "output.log"
"""In an attempt's folder: all that its process prints."""


def adopt(folder: Path, temporary: str) -> None:
    """Have this process print into `folder`, and keep its temporary files in `temporary`."""
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for witness in _witnesses():
        witness.touch()
    os.dup2(output, 1)
    os.dup2(output, 2)


def is_intact(folder: Path) -> bool:
    """Whether the files that `adopt` made are all still there."""
    return all(path.exists() for path in (folder / OUTPUT, *_witnesses()))


def _witnesses() -> list[Path]:
    """A file in each of a job's temporary folders. Its loaders' sockets are in the second."""
    folders = (tempfile.gettempdir(), multiprocessing.util.get_temp_dir())
    return [Path(folder, ".in-use") for folder in folders]
