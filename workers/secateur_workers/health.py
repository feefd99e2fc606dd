"""Whether a worker can run jobs. While it cannot, it claims none, and tries to repair itself."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from secateur.store import space
from secateur.store.settings import GIB, ServiceSettings
from secateur_workers import hardware
from secateur_workers.disk import InputCache, Workspace
from secateur_workers.launcher import Launcher
from secateur_workers.messages import Died, Hindered, Order
from secateur_workers.process import JobProcess

log = logging.getLogger(__name__)

_REHEARSAL_SECONDS = 300


class Health:
    def __init__(
        self, settings: ServiceSettings, workspace: Workspace, cache: InputCache, launcher: Launcher
    ) -> None:
        self._settings, self._workspace, self._cache = settings, workspace, cache
        self._launcher = launcher
        self._lock = threading.Lock()
        self._proven = False
        """Whether a job process has started since the last trouble."""
        self._suspect_gpus: set[str] = set()
        self._rest_until = 0.0
        self.trouble: str | None = None

    def check(self) -> bool:
        """Repair what can be repaired, and say whether to claim jobs."""
        with self._lock:
            if time.monotonic() >= self._rest_until:
                self._report(self._examine())
            return self.trouble is None

    def doubt(self, hindrance: Hindered) -> None:
        """Take note that an attempt could not go on. No job is claimed before the next check."""
        with self._lock:
            self._proven = False
            self._suspect_gpus.update(hindrance.gpus)
            self._report(hindrance.reason)
            if hindrance.full and not self.is_full():
                # There is a little room, which was too little: trying again at once is no use.
                self._rest_until = time.monotonic() + self._settings.lease_seconds

    def is_full(self) -> bool:
        return any(map(space.is_full, self._folders))

    def has_ample_room(self) -> bool:
        """Whether a job that runs out of space here has only its own size to blame."""
        with suppress(OSError):
            disks = map(shutil.disk_usage, self._folders)
            return not self.is_full() and all(d.free >= min(GIB, d.total / 2) for d in disks)
        return False

    @property
    def _folders(self) -> list[Path]:
        return [self._workspace.folder, Path(tempfile.gettempdir()), self._cache.engine_folder]

    def _report(self, trouble: str | None) -> None:
        if trouble and trouble != self.trouble:
            log.warning("claiming no jobs: %s", trouble)
        elif self.trouble and not trouble:
            log.info("claiming jobs again")
        self.trouble = trouble

    def _examine(self) -> str | None:
        try:
            if self.is_full():
                self._cache.clear()
            self._workspace.ensure()
            for folder in self._folders:
                folder.mkdir(parents=True, exist_ok=True)
                space.check_room(folder)
            self._launcher.ensure()
            trouble = None if self._proven else self._rehearse()
        except (OSError, EOFError) as error:
            trouble = Hindered.by(error).reason
        if not trouble:
            self._suspect_gpus.clear()
        self._proven = not trouble
        return trouble

    def _rehearse(self) -> str | None:
        """Start a job process with nothing to do, and try the GPUs that have failed."""
        (folder := self._workspace.folder / "rehearsal").mkdir(exist_ok=True)
        order = Order(None, folder, {"CUDA_VISIBLE_DEVICES": ""}, None, 0)
        try:
            with closing(JobProcess(self._launcher.context, order, _REHEARSAL_SECONDS)) as process:
                while (ending := process.receive(timeout=1)) is None:
                    pass
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        failure = ending if isinstance(ending, Hindered | Died) else failed_gpu(self._suspect_gpus)
        return failure.reason if failure else None


def failed_gpu(gpus: Iterable[str]) -> Hindered | None:
    """Run a kernel on each of these GPUs, and name the first on which that fails."""
    for uuid in gpus:
        if error := hardware.try_device(uuid).error:
            return Hindered(f"{uuid} does not work: {error}", gpus=(uuid,))
    return None
