"""One case of each fault. A job that is hit must end exactly as one that was not."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from secateur.client import FailedError
from tests.service import faults
from tests.service.deployment import Deployment
from tests.service.servers import until
from tests.service.workload import Workload, training

SETTINGS = {"lease_seconds": 4, "snapshot_seconds": 0.1}
STEPS = [training(1), training(25, mixup=0.2, checkpoint_every=10)]


class Trial:
    def __init__(self, deployment):
        self.deployment, self.client = deployment, deployment.client
        self.work = Workload(deployment)
        self.unbroken = self.ending(self.work.submit(STEPS))

    def ending(self, job):
        model = self.client.wait(job, timeout=600).model
        checkpoints = [self.work.weights(kept.id) for kept in self.client.checkpoints(job)]
        return self.work.weights(model), self.work.curve(job), checkpoints

    def begin(self):
        """A job in its second step, with a snapshot from there, and its process held still."""
        job = self.work.submit(STEPS)
        until(lambda: any(point.step == 1 for point in self.client.metrics(job)), 600)
        earlier = self.deployment.blobs()
        until(lambda: any(key.startswith(job) for key in self.deployment.blobs() - earlier))
        process = self.deployment.job_processes()[job]
        process.suspend()
        return job, process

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
        assert job.resumed_from >= job.result.steps[0].iterations


@pytest.mark.parametrize("backing", ["distributed"], indirect=True)
@pytest.mark.parametrize("fault", faults.OF_SERVERS)
def test_a_job_survives_its_servers(trial, fault):
    assert trial.survive(fault).status == "succeeded"


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_job_whose_snapshot_is_gone_starts_over(trial):
    job, process = trial.begin()
    trial.deployment.rows(
        "UPDATE jobs SET snapshot = json_set(snapshot, '$.blob.key', 'gone'), lease_until = 0,"
        " attempt = attempt + 1 WHERE id = ?",  # which also fences a snapshot on its way in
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
        (saved,) = deployment.rows("SELECT snapshot ->> 'iterations' FROM jobs WHERE id = ?", job)
        assert saved >= trial.work.curve(job)[-1][2] >= reached
