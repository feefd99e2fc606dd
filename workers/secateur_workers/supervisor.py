"""One attempt at one job: fetch its inputs, start its process, follow it, record its end."""

import errno
import logging
import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ByteSize
from sqlalchemy import Row

from secateur.spec.errors import SecateurError
from secateur.spec.events import Log, Point, Progress, Timing, Tried
from secateur.spec.service import Failure, Hardware
from secateur.store import space, urls
from secateur.store.backends import Store
from secateur.store.errors import (
    NotFoundError,
    StorageFullError,
    StoreError,
    TooLargeError,
    UnavailableError,
)
from secateur.store.leases import FencedError
from secateur.store.periodic import every
from secateur_workers.activity import Activity
from secateur_workers.disk import InputCache, Workspace
from secateur_workers.family import SearchFamily
from secateur_workers.health import Health, failed_gpu
from secateur_workers.inputs import JobInputs
from secateur_workers.launcher import Launcher
from secateur_workers.lease import Drain, Lease
from secateur_workers.messages import (
    Check,
    CheckpointSaved,
    Died,
    Ending,
    Failed,
    Hindered,
    NextTask,
    Order,
    Run,
    SnapshotSaved,
    Stopped,
    Succeeded,
)
from secateur_workers.process import JobProcess
from secateur_workers.recorder import Recorder
from secateur_workers.scratch import OUTPUT
from secateur_workers.timing_lock import TimingLock
from secateur_workers.turn import Turn

log = logging.getLogger(__name__)

_MEMORY_SHARE = 0.9
_LOGGED_OUTPUT_BYTES = 32_000
_NOT_LISTED = (
    "This service uses its own HF_TOKEN and Hub cache only for the names that its operator lists "
    "in SECATEUR_HUB_NAMES"
)


@dataclass(frozen=True)
class Site:
    """What the attempts on one worker share."""

    store: Store
    hardware: Hardware
    workspace: Workspace
    cache: InputCache
    launcher: Launcher
    health: Health
    timing_lock: TimingLock
    drain: Drain


class Supervisor:
    def __init__(self, site: Site, job: Row[Any], gpus: Sequence[str], turn: Turn) -> None:
        self._site, self._job, self._gpus, self._turn = site, job, gpus, turn
        self._yielding = False
        self._settings = site.store.settings
        self._lease = Lease(site.store, job, site.drain)
        self._recorder = Recorder(self._lease)
        self._family = SearchFamily(self._lease, site.hardware, site.cache, turn)
        self._folder = site.workspace.folder / f"{job.id}.{job.attempt}"

    def run(self) -> None:
        """Run the attempt. Never raises: if its end cannot be recorded, the sweeper requeues it."""
        log.info("%s: attempt %d started", self._job.id, self._job.attempt)
        try:
            with every(self._settings.tick_seconds, self._lease.renew):
                self._attempt()
        except FencedError:
            log.info("%s: cancelled, or given to another worker", self._job.id)
        except StoreError as error:
            log.warning("%s: its end could not be recorded: %s", self._job.id, error)
        except Exception:
            log.exception("%s: its end could not be recorded", self._job.id)
        finally:
            self._lease.tidy()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _attempt(self) -> None:
        try:
            self._conclude(self._judge(self._compute()))
        except (UnavailableError, StorageFullError) as error:
            # `Lease.persist` gives up only at a shutdown or at the job's time limit.
            self._conclude(Stopped() if self._site.drain.begun else _failed(error.code, str(error)))
        except SecateurError as error:
            if isinstance(error, NotFoundError) and self._job.snapshot:
                # As after a restore, where the files were copied later than the database.
                self._recorder.start_over("a file is missing, which may be its snapshot")
                return
            self._conclude(_failed(error.code, str(error)))
        except (OSError, EOFError) as error:
            self._conclude(Hindered.by(error))

    def _judge(self, ending: Ending) -> Ending:
        """Blame the worker for a death that a full disk or a broken GPU explains."""
        if not isinstance(ending, Died) or self._site.drain.begun:
            return ending
        if self._site.health.is_full():
            return Hindered("the worker's disk is full", full=True)
        return failed_gpu(self._gpus) or ending

    def _stage(self, inputs: JobInputs) -> Check | Run:
        """Fetch the inputs. Trouble with this machine's disk is raised as the `OSError` it is."""
        space.check_room(self._folder)
        try:
            return inputs.stage(self._site.cache, self._folder / "inputs")
        except StorageFullError as error:
            raise OSError(errno.ENOSPC, str(error)) from error

    def _download(self, url: str) -> Ending | None:
        """Fetch an upload's file and store it, as if its user had sent it."""
        limit, path = self._settings.max_upload_size, self._folder / "download"
        with path.open("wb") as file:
            for chunk in urls.read(url, self._settings.allowed_urls):
                self._lease.check()
                if file.tell() + len(chunk) > limit:
                    raise TooLargeError(
                        f"url: the file is larger than the limit of {limit:,} bytes, which "
                        "SECATEUR_MAX_UPLOAD_SIZE sets"
                    )
                if ending := Stopped() if self._site.drain.begun else self._check_time():
                    return ending
                file.write(chunk)
        self._recorder.downloaded(url, path)
        return None

    def _compute(self) -> Ending:
        site, lease = self._site, self._lease
        self._folder.mkdir()
        inputs = lease.persist(lambda: JobInputs(site.store, self._job))
        if inputs.url:
            if unfinished := self._download(inputs.url):
                return unfinished
            inputs = lease.persist(lambda: JobInputs(site.store, self._job))
        if self._job.kind == "job":
            self._recorder.ancestor = inputs.ancestor
        slots = self._settings.cpu_slots
        order = Order(
            work=lease.persist(lambda: self._stage(inputs)),
            folder=self._folder,
            environment={
                "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
                "SECATEUR_CACHE_DIR": str(site.cache.engine_folder),
            },
            threads=max(1, site.hardware.cores // slots) if slots > 1 else None,
            snapshot_seconds=self._settings.snapshot_seconds,
            hub_access=inputs.hub_access,
        )
        lease.process = JobProcess(site.launcher.context, order, self._settings.lease_seconds)
        with closing(lease.process) as process, site.timing_lock.shared_by(process):
            ending = self._follow(process)
        match ending:
            case Failed(Failure(code=code, detail=detail)) if order.hub_access != "token":
                of_the_hub = "HF_TOKEN" in detail or "the Hub cannot be reached" in detail
                return _failed(code, f"{detail}. {_NOT_LISTED}") if of_the_hub else ending
        return ending

    def _follow(self, process: JobProcess) -> Ending:
        heard = inspected = time.monotonic()
        turn_is_over = False
        activity = Activity(process, self._settings.stuck_seconds)
        while True:
            message = process.receive(timeout=0.5)
            match message:
                case Log() | Progress() | Point():
                    self._recorder.add(message)
                case Tried():
                    self._recorder.tried(message)
                case SnapshotSaved():
                    if turn_is_over:  # it stops here, or at its next snapshot if it has trained on
                        self._yielding = True
                        process.signal(signal.SIGTERM)
                    self._recorder.snapshot(message)
                case CheckpointSaved():
                    self._recorder.checkpoint(message)
                case Timing():
                    self._time(process, message.active)
                case Succeeded() | Failed() | Stopped() | Died() | Hindered():
                    return message
                case NextTask() if self._family.mailbox.should_leave():
                    self._yielding = True
                    return Stopped()
                case _ if message:
                    self._family.serve(message, process)
            self._recorder.flush_if_due()
            now = time.monotonic()
            if message is not None or process.paused:
                heard = now
            if now > inspected + 1:
                inspected, turn_is_over = now, self._job.kind == "job" and self._turn.is_over()
                ending = self._check_limits(process)
                if ending := ending or self._check_life(process, activity, silence=now - heard):
                    return ending

    def _time(self, process: JobProcess, active: bool) -> None:
        if not active:
            self._site.timing_lock.release(process)
        elif self._job.request["target"]["device"] == "cpu":  # a GPU is never shared anyway
            self._site.timing_lock.acquire(process)
        process.reply()

    def _check_limits(self, process: JobProcess) -> Ending | None:
        """Enforce the limits on time and memory, and pass on a shutdown."""
        settings, drain = self._settings, self._site.drain
        if drain.overdue:
            return Stopped()
        if drain.begun:
            process.signal(signal.SIGTERM)
        if ending := self._check_time():
            return ending
        memory = settings.max_job_memory or int(self._site.hardware.memory_bytes * _MEMORY_SHARE)
        if process.exceeds(memory):
            return _failed(
                "memory_limit",
                f"the job needed more than its limit of {ByteSize(memory).human_readable()} of "
                "memory; use a smaller batch or input, or raise SECATEUR_MAX_JOB_MEMORY",
            )
        return None

    def _check_time(self) -> Failed | None:
        settings = self._settings
        if self._lease.out_of_time and self._job.queue == "download":
            return _failed(
                "time_limit",
                f"the download did not end within {settings.max_download_seconds:g} seconds; "
                "try again, upload the file yourself, or raise SECATEUR_MAX_DOWNLOAD_SECONDS",
            )
        if self._lease.out_of_time:
            return _failed(
                "time_limit",
                f"the job ran past its limit of {settings.max_job_seconds:g} seconds; "
                "split it into several jobs, or raise SECATEUR_MAX_JOB_SECONDS",
            )
        return None

    def _check_life(self, process: JobProcess, activity: Activity, silence: float) -> Died | None:
        """Give up on a job that hangs. Its stack goes into its output, and so into the log."""
        settings = self._settings
        if activity.is_stuck(silence):
            reason = f"it was stuck, and used no CPU for {settings.stuck_seconds:g} seconds"
        elif silence > settings.stall_seconds:
            reason = f"it made no progress for {settings.stall_seconds:g} seconds"
        else:
            return None
        process.print_stack()
        return Died(reason)

    def _conclude(self, ending: Ending) -> None:
        match ending:
            case Succeeded():
                self._recorder.succeed(ending)
                log.info("%s: succeeded", self._job.id)
            case Failed(failure):
                self._recorder.fail(failure)
                log.info("%s: failed: %s", self._job.id, failure.detail, extra=self._output())
            case Died(reason, lapsed) if not self._site.drain.begun:
                self._recorder.requeue("lapse" if lapsed else "crash", reason)
                log.warning("%s: %s", self._job.id, reason, extra=self._output())
            case Hindered():
                self._give_back(ending)
            case Stopped() if self._yielding:
                self._recorder.requeue("blameless", "it made way for a project that had no slot")
                log.info("%s: made way for another project", self._job.id)
            case _:
                self._recorder.requeue("blameless", "its worker shut down")
                log.info("%s: queued again", self._job.id)

    def _give_back(self, hindrance: Hindered) -> None:
        """Queue the job again. That counts against it only if it fills a roomy disk by itself."""
        shutil.rmtree(self._folder, ignore_errors=True)
        if hindrance.full and self._site.health.has_ample_room():
            reason = "it filled its worker's disk, or /dev/shm; give the worker more room"
            self._recorder.requeue("overflow", reason)
        else:
            self._site.health.doubt(hindrance)
            self._recorder.requeue("blameless", hindrance.reason)
        log.warning("%s: %s", self._job.id, hindrance.reason)

    def _output(self) -> dict[str, Any]:
        """The tail of the process's output, for the operator's log."""
        with suppress(OSError), (self._folder / OUTPUT).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _LOGGED_OUTPUT_BYTES))
            return {"fields": {"output": file.read().decode(errors="replace") or None}}
        return {}


def _failed(code: str, detail: str) -> Failed:
    return Failed(Failure(code=code, detail=detail))
