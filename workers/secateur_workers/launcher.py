"""How job processes start: forked from one that has already imported torch, where that is safe."""

import errno
import logging
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import sys
from multiprocessing.context import ForkServerContext, SpawnContext
from pathlib import Path
from typing import Any

import psutil

log = logging.getLogger(__name__)

Context = ForkServerContext | SpawnContext

PRELOAD = "secateur_workers.preload"

# multiprocessing has no public way to reach its fork server.
_server: Any = multiprocessing.forkserver._forkserver


class Launcher:
    """Chooses between a fork server and, at some seconds a job, fresh interpreters.

    CUDA reads which GPUs it may use only once, and does not survive a fork; nor do macOS's
    frameworks, nor any thread that an import has started.
    """

    def __init__(self, *, has_gpus: bool) -> None:
        # Or the new interpreter would import a user's own `torch.py` from the current folder.
        os.environ["PYTHONSAFEPATH"] = "1"
        self.context: Context = multiprocessing.get_context("spawn")
        self._inspected: int | None = None
        """The pid of the fork server that was found to have no other thread."""
        if not has_gpus and sys.platform == "linux":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            self.context = multiprocessing.get_context("forkserver")
            self.context.set_forkserver_preload([PRELOAD])

    def ensure(self) -> None:
        """Have a fork server that is safe to fork, or else do without one from now on."""
        if not isinstance(self.context, ForkServerContext):
            return
        (folder := Path(multiprocessing.util.get_temp_dir())).mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "another user has taken its folder", str(folder))
        if _server._forkserver_pid and not Path(_server._forkserver_address).exists():
            _kill_server()  # its socket has been cleaned out of /tmp
        _server.ensure_running()  # which replaces one that has died
        if _server._forkserver_pid == self._inspected:
            return
        if strays := _stray_threads(self.context):
            log.warning(
                "an import has started %d thread(s) in the process that jobs are forked from, "
                "so each job starts a fresh interpreter, which takes some seconds longer",
                strays,
            )
            self.context = multiprocessing.get_context("spawn")
            _kill_server()
        self._inspected = _server._forkserver_pid


def _stray_threads(context: ForkServerContext) -> int:
    """The fork server's other threads, after a fork: OpenBLAS stops its own only then."""
    child = context.Process()
    child.start()  # returns once the server has finished its imports
    child.kill()  # it may be waiting for a lock that one of those threads held
    child.join()
    return psutil.Process(_server._forkserver_pid).num_threads() - 1


def _kill_server() -> None:
    """Running jobs do not need it. It is left for multiprocessing to reap."""
    os.kill(_server._forkserver_pid, signal.SIGKILL)
    os.waitid(os.P_PID, _server._forkserver_pid, os.WEXITED | os.WNOWAIT)
