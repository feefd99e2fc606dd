"""A worker's own trouble, a full disk and a stalled download cost no job anything."""

import os
import socket
from contextlib import suppress

import psutil
import pytest

from secateur.client import FailedError
from tests.service import faults
from tests.service.deployment import Deployment
from tests.service.disks import needs_namespaces
from tests.service.servers import until
from tests.service.workload import NET, Workload, training

pytestmark = [pytest.mark.slow, needs_namespaces]

STEPS = [training(6)]


@pytest.fixture(scope="module")
def silent_hub():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        yield listener


@pytest.fixture(scope="module")
def work(tmp_path_factory, silent_hub):
    folder = tmp_path_factory.mktemp("t")
    settings = {"lease_seconds": 5, "snapshot_seconds": 0.1, "max_download_seconds": 8}
    with Deployment(folder, disk=96 * 2**20, **settings) as deployment:
        deployment.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": str(folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        yield Workload(deployment.start())


@pytest.fixture(scope="module")
def unbroken(work):
    return work.weights(work.run(STEPS).model)


def the_worker(work):
    (worker,) = work.client.workers()
    return worker


@pytest.mark.parametrize("fault", faults.OF_DISKS)
def test_a_job_is_not_blamed_for_its_workers_disk(work, unbroken, fault):
    job, behind = work.submit(STEPS), work.submit([{"type": "evaluate"}])
    process = until(lambda: work.deployment.job_processes().get(job), pause=0.01)
    process.suspend()
    fault(work.deployment, process)
    with suppress(psutil.NoSuchProcess):
        process.resume()
    upload = work.client.add_dataset(work.data_file)
    assert work.weights(work.client.wait(job, timeout=300).model) == unbroken
    work.client.wait(behind, timeout=300)
    assert work.client.ready(upload).status == "ready"
    assert work.client.job(behind).attempt == 1
    assert work.deployment.setbacks() == {}
    until(lambda: the_worker(work).healthy)


def test_a_full_disk_shows_and_is_freed_through_the_api(work, tmp_path):
    deployment, client = work.deployment, work.client
    (junk := tmp_path / "junk.bin").write_bytes(os.urandom(20 * 2**20))
    with pytest.raises(FailedError) as large:  # its file is still kept, for backups
        client.ready(client.add_dataset(junk))
    ended = work.submit([{"type": "evaluate"}])
    client.wait(ended)

    deployment.disk.fill()
    until(lambda: not the_worker(work).healthy)
    assert "disk is full" in the_worker(work).trouble
    answer = deployment.http.get("/readyz")
    assert (answer.status_code, answer.json()["code"]) == (503, "storage_full")
    body = {"model": work.trained, "dataset": work.dataset, "steps": [{"type": "evaluate"}]}
    job = until(lambda: deployment.http.post("/v1/jobs", json=body).json().get("id"))
    assert client.job(job).waiting_for.startswith("a healthy worker")

    # The worst case: SQLite gives up its log at a shutdown, and something else takes that room.
    deployment.stop()
    deployment.disk.fill()
    deployment.start_api()
    client.delete(ended)
    deployment.disk.fill()
    client.delete(large.value.id)

    assert deployment.http.get("/readyz").status_code == 200
    assert client.wait(job, timeout=300).after.top1 > 0.5
    assert (client.job(job).attempt, the_worker(work).healthy) == (1, True)
    deployment.disk.free()


def test_a_stalled_download_holds_up_nothing_and_ends(work, silent_hub):
    client, running = work.client, work.deployment.job_processes
    stalled, unwanted = (
        client.add_model(architecture="timm:resnet18.a1_in1k", pretrained=True) for _ in range(2)
    )
    connection, _ = silent_hub.accept()
    other = client.ready(client.add_model(**NET))
    assert (other.status, client.model(stalled).status) == ("ready", "checking")
    until(lambda: unwanted.id in running())
    client.delete(unwanted)
    until(lambda: unwanted.id not in running())
    with pytest.raises(FailedError, match="SECATEUR_MAX_DOWNLOAD_SECONDS") as failure:
        client.ready(stalled, timeout=120)
    assert failure.value.code == "time_limit"
    connection.close()
