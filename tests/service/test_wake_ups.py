"""A wake-up only makes a worker look sooner."""

import pytest

from tests.service.deployment import Deployment
from tests.service.workload import Workload


@pytest.mark.slow
def test_an_idle_worker_runs_a_job_whose_wake_ups_never_reach_it(tmp_path):
    with Deployment(tmp_path, lease_seconds=5) as deployment:
        deployment.start_api("--no-worker")
        deployment.environment["SECATEUR_BROKER_URL"] = f"sqlite:///{tmp_path}/elsewhere.db"
        deployment.start_worker()
        assert Workload(deployment).run([{"type": "evaluate"}]).after.images
