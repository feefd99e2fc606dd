"""One case of each fault. A job that is hit must end exactly as one that was not."""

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
from tests.service.workload import NET, Workload, training

pytestmark = pytest.mark.slow

SETTINGS = {"lease_seconds": 4, "snapshot_seconds": 0.1, "turn_seconds": 0.1}
STEPS = [training(1), training(16, mixup=0.2, checkpoint_every=7)]


class Trial:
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

    def begin(self):
        """A job with a snapshot from within its second step, and its process held still."""
        job = self.work.submit(STEPS)
        process = until(lambda: self.deployment.job_processes().get(job), 600)
        # It runs in short turns, so that it cannot end first however fast the machine is.
        pause = 0.02
        while True:
            process.suspend()
            time.sleep(pause)
            saved = self.saved(job)
            if saved > self.first_step:
                return job, process
            pause = min(1.5 * pause, 0.5) if saved == self.first_step else 0.02
            process.resume()
            time.sleep(0.02)

    def survive(self, fault):
        job, process = self.begin()
        behind = self.work.submit([{"type": "evaluate"}])
        fault(self.deployment, process)
        with suppress(psutil.NoSuchProcess):
            process.resume()
        assert self.ending(job) == self.unbroken
        self.client.wait(behind, timeout=600)
        self.client.wait(self.work.submit([{"type": "evaluate"}]), timeout=600)
        return self.client.job(job)


@pytest.fixture(scope="module")
def trial(tmp_path_factory, backing):
    with Deployment(tmp_path_factory.mktemp("faults"), backing, **SETTINGS) as deployment:
        yield Trial(deployment.start())
        deployment.stop()
        until(lambda: not deployment.processes())


@pytest.mark.parametrize("fault", faults.ANYWHERE)
def test_a_job_survives(trial, fault):
    job = trial.survive(fault)
    if fault in faults.INTERRUPTING:
        assert job.attempt > 1
        assert job.resumed_from > trial.first_step


@pytest.mark.parametrize("backing", ["distributed"], indirect=True)
@pytest.mark.parametrize("fault", faults.OF_SERVERS)
def test_a_job_survives_its_servers(trial, fault):
    assert trial.survive(fault).status == "succeeded"


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_long_job_makes_way_for_another_project_and_loses_nothing(trial):
    job, process = trial.begin()
    admission = jobs.Admission("other", max_queued=2)
    with trial.deployment.database.write() as db:
        model = jobs.submit_check(db, admission, "model", {}, ModelUpload(**NET)).id
        rival = jobs.submit(db, admission, JobRequest(model=model, steps=[{"type": "analyze"}])).id
    until(
        lambda: trial.deployment.rows("SELECT id FROM assets WHERE status = 'checking'", None) == []
    )
    time.sleep(SETTINGS["lease_seconds"])  # in which an idle worker could have taken it
    process.resume()
    assert trial.ending(job) == trial.unbroken
    info = trial.client.job(job)
    assert (info.attempt, job in trial.deployment.setbacks()) == (2, False)
    assert any("made way" in line.message for line in trial.client.events(job))
    (ended,) = trial.deployment.rows("SELECT finished_at FROM jobs WHERE id = :id", rival)
    assert ended < info.finished_at.timestamp()


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_job_whose_snapshot_is_gone_starts_over(trial):
    job, process = trial.begin()
    trial.deployment.rows(
        "UPDATE jobs SET snapshot = json_set(snapshot, '$.blob.key', 'gone'), lease_until = 0,"
        " attempt = attempt + 1 WHERE id = :id",  # which also fences a snapshot on its way in
        job,
    )
    assert trial.ending(job) == trial.unbroken
    assert trial.client.job(job).resumed_from == 0
    assert faults.gone(process)


def test_a_job_that_keeps_dying_fails_with_the_reason(trial):
    job = trial.work.submit([training(100_000)])
    for _ in range(3):
        process = until(lambda: trial.deployment.job_processes().get(job), 600)
        process.kill()
        until(lambda process=process: faults.gone(process))
    with pytest.raises(FailedError, match=r"gave up after \d attempts.*signal 9") as failure:
        trial.client.wait(job, timeout=600)
    assert failure.value.code == "crashed"


def test_the_whole_embedded_service_is_killed_and_then_stopped(tmp_path):
    with Deployment(tmp_path, **SETTINGS) as deployment:
        trial = Trial(deployment.start_api())
        job, _ = trial.begin()
        os.killpg(deployment.api.pid, signal.SIGKILL)
        until(lambda: not deployment.processes())

        deployment.start_api()
        assert trial.ending(job) == trial.unbroken
        assert trial.client.job(job).resumed_from > 0
        assert len(list((deployment.home() / "work").iterdir())) == 1

        # SIGTERM loses no training at all, and counts as no failure.
        job = trial.work.endless()
        reached = trial.work.curve(job)[-1][2]
        assert deployment.stop()[-1] == 0
        until(lambda: not deployment.processes())
        deployment.start_api("--no-worker")
        assert trial.client.job(job).status == "queued"
        assert list(trial.client.events(job))[-1].message == "Queued again: its worker shut down"
        assert trial.saved(job) >= trial.work.curve(job)[-1][2] >= reached
