"""One case of each fault. A job that is hit must end exactly as one that was not.

A worker takes long to start and a job long to deliver, so one job meets several faults in turn,
and the tests are in the order that starts the fewest workers.
"""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from secateur.client import FailedError
from secateur.spec.service import JobRequest, ModelUpload
from secateur.store import jobs
from tests.service import faults
from tests.service.deployment import Deployment
from tests.service.servers import until
from tests.service.workload import NET, Workload, search, training

pytestmark = pytest.mark.slow

SETTINGS = {"lease_seconds": 4, "snapshot_seconds": 0.1, "turn_seconds": 0.1}
SETTINGS |= {"stuck_seconds": 600}  # a job is held still while a worker starts
STEPS = [training(1), training(24, mixup=0.2, checkpoint_every=10)]
EVALUATE = [{"type": "evaluate"}]


class Drill:
    def __init__(self, deployment):
        self.deployment, self.client = deployment, deployment.client
        self.work = Workload(deployment)
        self.unbroken = self.ending(job := self.work.submit(STEPS))
        self.first_step = self.client.job(job).result.steps[0].iterations

    def ending(self, job):
        model = self.client.wait(job, timeout=600).model
        checkpoints = [self.work.weights(kept.id) for kept in self.client.checkpoints(job)]
        return self.work.weights(model), self.work.curve(job), checkpoints

    def saved(self, job):
        """The optimiser steps in the job's snapshot."""
        (steps,) = self.deployment.rows(
            "SELECT snapshot ->> 'iterations' FROM jobs WHERE id = :id", job
        )
        return int(steps or 0)

    def process(self, job):
        return until(lambda: self.deployment.job_processes().get(job), 600, pause=0.02)

    def hold(self, job):
        """Its process, held still after a new snapshot from within its second step."""
        process, before = self.process(job), max(self.saved(job), self.first_step)
        # It runs in short turns, so that it cannot end first however fast the machine is.
        pause = 0.02
        while True:
            try:
                process.resume()
                time.sleep(0.02)
                process.suspend()
            except psutil.NoSuchProcess:  # an outage has cost it its lease
                process = self.process(job)
                continue
            time.sleep(pause)
            if (saved := self.saved(job)) > before:
                return process
            pause = min(1.5 * pause, 0.5) if saved == before else 0.02

    def begin(self):
        job = self.work.submit(STEPS)
        return job, self.hold(job)

    def survive(self, *each):
        job, process = self.begin()
        behind = []
        for fault in each:
            process = self.hold(job) if behind else process
            attempt, saved = self.client.job(job).attempt, self.saved(job)
            behind.append(self.work.submit(EVALUATE))
            fault(self.deployment, process)
            if fault in faults.INTERRUPTING:
                until(lambda attempt=attempt: self.client.job(job).attempt > attempt, 600, 0.02)
                assert self.client.job(job).resumed_from >= saved, fault
            elif fault is each[-1]:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
        assert self.ending(job) == self.unbroken
        for other in (*behind, self.work.submit(EVALUATE)):
            self.client.wait(other, timeout=600)

    def ready_child(self, job, besides=None):
        """The id of a child of this search, which has started up while its parent is held."""
        rows = self.deployment.rows
        query = "SELECT id FROM jobs WHERE parent = :id"
        (child,) = until(lambda: {*rows(query, job)} - {besides}, 600, pause=0.02)
        self.process(job).suspend()
        until(lambda: rows("SELECT job_id FROM mailboxes WHERE job_id = :id", child), 600)
        return child


@pytest.fixture(scope="module")
def _drill(tmp_path_factory, backing):
    with Deployment(tmp_path_factory.mktemp("faults"), backing, **SETTINGS) as deployment:
        yield Drill(deployment.start())
        deployment.stop()
        until(lambda: not deployment.processes())


@pytest.fixture
def drill(_drill):
    _drill.deployment.keep_workers(1)
    return _drill


@pytest.fixture
def drill_of_two(_drill):
    _drill.deployment.keep_workers(2)
    return _drill


def test_a_job_survives_its_processes(drill):
    drill.survive(faults.kill_job, faults.kill_guard, faults.freeze_worker, faults.kill_api)


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_long_job_makes_way_for_another_project_and_loses_nothing(drill):
    job, process = drill.begin()
    admission = jobs.Admission("other", max_queued=2)
    with drill.deployment.database.write() as db:
        model = jobs.submit_check(db, admission, "model", {}, ModelUpload(**NET)).id
        rival = jobs.submit(db, admission, JobRequest(model=model, steps=[{"type": "analyze"}])).id
    until(
        lambda: drill.deployment.rows("SELECT id FROM assets WHERE status = 'checking'", None) == []
    )
    time.sleep(SETTINGS["lease_seconds"])  # in which an idle worker could have taken it
    process.resume()
    assert drill.ending(job) == drill.unbroken
    info = drill.client.job(job)
    assert (info.attempt, job in drill.deployment.setbacks()) == (2, False)
    assert any("made way" in line.message for line in drill.client.events(job))
    (ended,) = drill.deployment.rows("SELECT finished_at FROM jobs WHERE id = :id", rival)
    assert ended < info.finished_at.timestamp()


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_job_whose_snapshot_is_gone_starts_over(drill):
    job, process = drill.begin()
    drill.deployment.rows(
        "UPDATE jobs SET snapshot = json_set(snapshot, '$.blob.key', 'gone'), lease_until = 0,"
        " attempt = attempt + 1 WHERE id = :id",  # which also fences a snapshot on its way in
        job,
    )
    assert drill.ending(job) == drill.unbroken
    assert drill.client.job(job).resumed_from == 0
    assert faults.gone(process)


def test_a_job_that_keeps_dying_fails_with_the_reason(drill):
    job = drill.work.submit([training(100_000)])
    for _ in range(3):
        process = until(lambda: drill.deployment.job_processes().get(job), 600)
        process.kill()
        until(lambda process=process: faults.gone(process))
    with pytest.raises(FailedError, match=r"gave up after \d attempts.*signal 9") as failure:
        drill.client.wait(job, timeout=600)
    assert failure.value.code == "crashed"


@pytest.mark.parametrize("backing", ["distributed"], indirect=True)
def test_a_job_survives_its_servers(drill_of_two):
    drill_of_two.survive(*faults.OF_SERVERS)


def test_a_search_outlives_a_child_and_its_plan_replays(drill_of_two):
    drill, client = drill_of_two, drill_of_two.client
    job = drill.work.submit([search(workers=2, int8=False)])
    lost = drill.ready_child(job)
    assert [worker.jobs for worker in client.workers()] == [(job,), (job,)]
    assert next(client.jobs()).id == job
    parent, child = drill.process(job), drill.process(lost)
    child.suspend()
    parent.resume()
    until(lambda: any(drill.deployment.rows("SELECT ticket FROM mailboxes", None)), pause=0.02)
    child.kill()
    drill.ready_child(job, besides=lost)
    parent.resume()

    result, log = client.wait(job, timeout=600), [line.message for line in client.events(job)]
    assert any("signal 9" in line and "built again" in line for line in log)
    assert any("built by a child" in line for line in log)
    assert client.job(job).attempt == 1 and result.after.macs <= result.before.macs / 2
    assert drill.work.weights(drill.work.run(result.plan).model) == drill.work.weights(result.model)


def test_cancelling_a_search_ends_its_children(drill_of_two):
    drill = drill_of_two
    job = drill.work.submit([search(workers=2)])
    processes = drill.process(drill.ready_child(job)), drill.process(job)
    drill.client.cancel(job)
    until(lambda: all(map(faults.gone, processes)))
    assert not drill.deployment.rows("SELECT id FROM jobs WHERE parent = :id", job)
    assert not drill.deployment.rows("SELECT name FROM shared_files", None)


def test_a_job_survives_its_worker(drill_of_two):
    drill_of_two.survive(faults.kill_worker)


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_the_whole_embedded_service_is_killed_and_then_stopped(_drill):
    drill, deployment = _drill, _drill.deployment
    deployment.stop()
    deployment.start_api()
    job, _ = drill.begin()
    os.killpg(deployment.api.pid, signal.SIGKILL)
    until(lambda: not deployment.processes())

    deployment.start_api()
    assert drill.ending(job) == drill.unbroken
    assert drill.client.job(job).resumed_from > 0
    assert len(list((deployment.home() / "work").iterdir())) == 1

    # SIGTERM loses no training at all, and counts as no failure.
    job = drill.work.endless()
    reached = drill.work.curve(job)[-1][2]
    assert deployment.stop()[-1] == 0
    until(lambda: not deployment.processes())
    deployment.start_api("--no-worker")
    assert drill.client.job(job).status == "queued"
    assert list(drill.client.events(job))[-1].message == "Queued again: its worker shut down"
    assert drill.saved(job) >= drill.work.curve(job)[-1][2] >= reached
    drill.client.cancel(job)
