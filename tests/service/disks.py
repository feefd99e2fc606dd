"""A small disk that can really be filled: a tmpfs, in a namespace that needs no privileges."""

import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]

needs_namespaces = pytest.mark.skipif(
    subprocess.run(" ".join([*_UNSHARE, "true"]), shell=True, capture_output=True).returncode != 0,
    reason="this machine allows no user namespaces",
)


class SmallDisk:
    def __init__(self, folder, size):
        folder.mkdir(parents=True)
        script = 'mount -t tmpfs -o size="$1" tmpfs "$0" && echo && read end'
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", script, folder, str(size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "this needs user namespaces"
        pid = str(self._holder.pid)
        self.folder = folder
        self.enter = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]
        """The start of a command that sees the disk at `folder`."""
        self.outside = Path("/proc", pid, "root", *folder.parts[1:])
        """Where other processes see it."""

    def fill(self):
        with suppress(OSError), (self.outside / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def free(self):
        (self.outside / "filler").unlink()

    def close(self):
        self._holder.communicate()
