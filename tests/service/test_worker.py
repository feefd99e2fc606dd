"""A worker's parts, on their own."""

import errno
import hashlib
import multiprocessing
import os
import sys
import threading
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from secateur.spec.errors import ExportError
from secateur.spec.events import Progress, Snapshot
from secateur.store.errors import UnavailableError
from secateur.store.settings import ServiceSettings
from secateur_app.uploads import sweep_spool
from secateur_workers import guard
from secateur_workers.disk import InputCache, Workspace
from secateur_workers.health import Health
from secateur_workers.messages import Hindered, Order, SnapshotSaved, Stopped
from secateur_workers.process import JobProcess
from secateur_workers.relay import Relay, Suspended
from secateur_workers.timing_lock import TimingLock
from tests.service.faults import gone
from tests.service.servers import until


def order(folder, snapshot_seconds=30):
    return Order(None, folder, {}, None, snapshot_seconds)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a guarded process group in which a job and its helper only sleep."""

    def sleep(order, events, temporary):
        os.setpgid(0, 0)
        os.fork()
        time.sleep(600)
        os._exit(0)

    def start(lease_seconds=600):
        process = JobProcess(multiprocessing.get_context("fork"), order(tmp_path), lease_seconds)
        stack.enter_context(closing(process))
        job = psutil.Process(process.pid)
        return process, [job, *until(job.children)]

    monkeypatch.setattr(guard, "_become_job", sleep)
    with ExitStack() as stack:
        yield start


def test_the_guard_kills_the_whole_group_when_renewals_stop(start):
    process, family = start(lease_seconds=2)
    for _ in range(6):
        process.renew()
        assert process.receive(timeout=0.5) is None
    assert until(lambda: process.receive(timeout=1)).lapsed
    until(lambda: all(map(gone, family)))


def test_helpers_do_not_outlive_their_job(start):
    process, (job, helper) = start()
    job.kill()
    assert "signal 9" in until(lambda: process.receive(timeout=1)).reason
    until(lambda: gone(helper))


def test_whoever_times_a_model_runs_alone(start):
    lock, (first, ones), (second, twos), (late, threes) = TimingLock(), start(), start(), start()

    def only_running(family):
        until(
            lambda: all(
                (member.status() == psutil.STATUS_STOPPED) == (member not in family)
                for member in ones + twos + threes
            )
        )

    with lock.shared_by(second), ExitStack() as later:
        with lock.shared_by(first):
            lock.acquire(first)
            later.enter_context(lock.shared_by(late))
            waiting = threading.Thread(target=lock.acquire, args=[second])
            waiting.start()
            only_running(ones)
            assert waiting.is_alive()
        waiting.join()  # the first has left without releasing the lock, as a killed job does
        only_running(ones + twos)
        lock.release(second)
        only_running(ones + twos + threes)


def test_snapshots_go_by_the_clock_and_a_stop_waits_for_one(tmp_path):
    ours, theirs = multiprocessing.Pipe()
    relay = Relay(order(tmp_path), theirs, keep=None, deliver=None)

    def offer(iterations, finished=False):
        relay(Snapshot(iterations, finished, lambda path: path.write_text(str(iterations))))

    offer(1)
    offer(2, finished=True)
    offer(3)
    relay.stop()
    relay(Progress(0, "training", 0.5, None))
    with pytest.raises(Suspended):
        offer(4)
    sent = [ours.recv() for _ in iter(ours.poll, False)]
    assert [m.path.read_text() for m in sent if isinstance(m, SnapshotSaved)] == ["2", "4"]


class Remote:
    """Blobs whose content is their key, from a store that counts its reads."""

    def __init__(self):
        self.reads = []

    def path(self, key):
        return None

    def read(self, key, start, stop):
        self.reads.append(key)
        yield key.encode()


def test_the_cache_is_bounded_and_keeps_what_was_used_last(tmp_path):
    remote = Remote()
    cache = InputCache(remote, tmp_path / "cache", 8, tmp_path / "engine")
    keys = ["aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "far too large", "aaaa"]
    for index, key in enumerate(keys):
        blob = {"key": key, "size": len(key), "sha256": hashlib.sha256(key.encode()).hexdigest()}
        cache.fetch(blob, tmp_path / str(index))
        assert sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 8
        time.sleep(0.02)  # file times are coarse
    assert remote.reads == ["aaaa", "bbbb", "cccc", "bbbb", "far too large"]
    assert [(tmp_path / str(index)).read_text() for index in range(len(keys))] == keys
    with pytest.raises(UnavailableError, match="damaged"):
        cache.fetch({"key": "x", "size": 1, "sha256": "0" * 64}, tmp_path / "x")


def test_copies_that_were_long_unused_leave_the_cache(tmp_path):
    cache = InputCache(Remote(), tmp_path / "inputs", 8, tmp_path / "engine")
    names = ["inputs/new", "engine/datasets/old", "inputs/old", "engine/decoded/old.rows"]
    for name in names:
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(2**16))
        os.utime(path, (0, 0) if "old" in name else None)
    assert cache.expire(seconds=3600) == 2 * 2**16
    assert [name for name in names if (tmp_path / name).exists()] == names[:2]


def test_what_dead_processes_left_on_disk_is_removed(tmp_path):
    (tmp_path / "work" / "dead" / "job").mkdir(parents=True)
    with ExitStack() as stack:
        for name in ("one", "two"):
            stack.enter_context(closing(Workspace(tmp_path / "work", name))).ensure()
        assert {path.name for path in (tmp_path / "work").iterdir()} == {"one", "two"}

    (spool := tmp_path / "spool").mkdir()
    for name in ("old", "new"):
        (spool / name).touch()
    os.utime(spool / "old", (0, 0))
    sweep_spool(ServiceSettings(home=tmp_path))
    assert [path.name for path in spool.iterdir()] == ["new"]


def test_a_worker_whose_jobs_cannot_start_is_unhealthy_until_they_can(tmp_path, monkeypatch):
    broken = SimpleNamespace(context=multiprocessing.get_context("fork"), ensure=lambda: None)
    cache = InputCache(Remote(), tmp_path / "inputs", 8, tmp_path / "cache")
    with closing(Workspace(tmp_path / "work", "one")) as workspace:
        health = Health(ServiceSettings(home=tmp_path), workspace, cache, broken)
        monkeypatch.setitem(sys.modules, "secateur_workers.compute", None)
        assert not health.check() and "secateur_workers.compute" in health.trouble
        mended = SimpleNamespace(main=lambda order, pipe: pipe.send(Stopped()))
        monkeypatch.setitem(sys.modules, "secateur_workers.compute", mended)
        assert health.check() and health.trouble is None


@pytest.mark.parametrize(
    ("cause", "full"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), True),
        (RuntimeError("I/O error: No space left on device (os error 28)"), True),
        (OSError(errno.ENOENT, "No such file", "No space left on device"), False),
    ],
)
def test_a_full_disk_is_known_whatever_it_was_turned_into(cause, full):
    with pytest.raises(ExportError) as caught:
        try:
            raise cause
        except Exception:
            raise ExportError("it was not written") from None
    assert Hindered.by(caught.value).full == full
