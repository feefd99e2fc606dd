"""What a worker does with a job that takes too much, or hangs."""

import pytest

from secateur.client import FailedError
from tests.service.deployment import Deployment
from tests.service.servers import until
from tests.service.workload import NET, Workload, training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def strict(tmp_path_factory, hub):
    limits = {"max_job_seconds": 3600, "max_job_memory": "900MiB", "stall_seconds": 8}
    with Deployment(tmp_path_factory.mktemp("strict"), stuck_seconds=3, **limits) as deployment:
        deployment.environment |= hub.environment
        yield Workload(deployment.start_api())


def test_time_counts_over_all_attempts(strict):
    blocker, job = strict.endless(), strict.submit([training(100_000)])
    strict.deployment.rows("UPDATE jobs SET seconds = 3599 WHERE id = :id", job)
    strict.client.cancel(blocker)
    with pytest.raises(FailedError, match="SECATEUR_MAX_JOB_SECONDS") as failure:
        strict.client.wait(job, timeout=600)
    assert failure.value.code == "time_limit"


def test_memory(strict):
    # Each activation of a batch is 256 x 8 x 256 x 256 floats: half a gibibyte.
    model = strict.client.add_model(**{**NET, "input_size": [3, 256, 256]})
    with pytest.raises(FailedError, match="SECATEUR_MAX_JOB_MEMORY") as failure:
        strict.run([training(100, batch_size=256)], model=model.id)
    assert failure.value.code == "memory_limit"


def test_a_stuck_job_is_started_again_and_its_stack_is_logged(strict):
    job = strict.endless()
    strict.deployment.job_processes()[job].suspend()
    until(lambda: strict.client.job(job).attempt == 2)
    assert any("no CPU for 3 seconds" in line.message for line in strict.client.events(job))
    (logged,) = [line for line in strict.deployment.log() if "was stuck" in line["message"]]
    assert logged["job_id"] == job and 'compute.py", line' in logged["output"]
    strict.client.cancel(job)


def test_a_download_that_waits_is_not_stuck_and_shows_on_its_worker(strict):
    model = strict.client.add_model(architecture="hf:public/silent").id
    until(lambda: [(w.running, w.checks) for w in strict.client.workers()] == [(1, (model,))])
    query = "SELECT message FROM events WHERE job_id = :id AND level = 'warning'"
    (warning,) = until(lambda: strict.deployment.rows(query, model))
    assert "no progress for 8 seconds" in warning
    strict.client.delete(model)
