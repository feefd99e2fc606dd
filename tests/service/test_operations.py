"""What an operator meets: the commands, the log, the metrics and the compose file."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from secateur.client import Client
from secateur.store import keys
from secateur.store.settings import ServiceSettings
from tests.service.deployment import Deployment
from tests.service.servers import program, until
from tests.service.workload import Workload

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_api_the_worker_and_the_client_import_no_torch():
    modules = "secateur.client, secateur_app.cli, secateur_app.server, secateur_workers.worker"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_nor_have_they_loaded_it_after_a_job(service, work):
    work.run([{"type": "evaluate"}])
    parents = [p for p in service.processes() if {"serve", "worker"} & set(p.cmdline())]
    assert len(parents) == 2
    for process in parents:
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


def test_jobs_are_forked_from_a_process_with_no_other_thread(service, work):
    assert service.fork_server().num_threads() == 1


def test_logs_carry_request_and_job_ids(service, work):
    body = {"model": work.trained, "steps": [{"type": "analyze"}]}
    response = service.http.post("/v1/jobs", json=body, headers={"X-Request-ID": "trace-1"})
    job = response.json()["id"]
    work.client.wait(job)
    assert response.headers["x-request-id"] == "trace-1"
    (line,) = [line for line in service.log() if line.get("request_id") == "trace-1"]
    assert (line["job_id"], line["status"]) == (job, 202)
    until(
        lambda: any(e.get("job_id") == job and "succeeded" in e["message"] for e in service.log())
    )


def test_metrics(service, work):
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    succeeded = len(list(work.client.jobs("succeeded")))
    assert total("secateur_jobs", queue="auto", status="succeeded") == succeeded
    records = [*work.client.models(), *work.client.datasets()]
    stored = sum(
        total("secateur_stored_bytes", kind=k) for k in ("uploads", "results", "checkpoints")
    )
    assert stored == sum(file.size for record in records for file in record.files.values())
    assert total("secateur_workers") == total("secateur_database_up") == 1
    assert total("secateur_http_request_seconds_count", route="submit_job") >= succeeded


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_upload_size": "big"}, "SECATEUR_MAX_UPLOAD_SIZE"),
        ({"database_url": "mysql://x"}, "SECATEUR_DATABASE_URL"),
        ({}, "Address already in use"),
    ],
)
def test_a_service_that_cannot_start_says_why_in_a_line(tmp_path, settings, words):
    with (
        Deployment(tmp_path, **settings) as deployment,
        socket.create_server(("127.0.0.1", deployment.port)),
    ):
        run = deployment.command("serve", "--port", str(deployment.port))
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert words in run.stderr


def test_every_setting_is_documented():
    docs = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("deployment", "limits"))
    assert not [
        name for name in ServiceSettings.model_fields if f"SECATEUR_{name.upper()}`" not in docs
    ]


def test_the_compose_files_commands_and_settings_work(tmp_path, servers):
    command = [program("docker-compose"), "--profile", "gpu", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "POSTGRES_PASSWORD": "secret"}
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]
    api, worker = services["api"], services["worker"]
    assert all("healthcheck" in service for service in services.values())
    for part in ("command", "environment", "volumes"):
        assert services["gpu-worker"][part] == worker[part]

    with Deployment(tmp_path) as deployment:
        servers.postgres.create("secateur")

        def here(text):
            """Only the places change: the containers' hosts, the port and the volume."""
            for there, local in {
                "postgres:5432": f"127.0.0.1:{servers.postgres.port}",
                "redis:6379": f"127.0.0.1:{servers.redis.port}",
                "0.0.0.0": "127.0.0.1",
                "8000": deployment.port,
                api["volumes"][0]["target"]: deployment.home(),
            }.items():
                text = text.replace(there, str(local))
            return text

        def healthy(service):
            _, name, *arguments = map(here, service["healthcheck"]["test"])
            check = [Path(sys.executable).with_name(name), *arguments]
            return not subprocess.run(check, env=deployment.environment).returncode

        deployment.environment |= {name: here(value) for name, value in api["environment"].items()}
        deployment.environment["SECATEUR_HOME"] = str(deployment.home())
        deployment.client = Client(deployment.url, deployment.command("keys", "create").stdout)
        assert not healthy(worker)
        for service in (api, worker):
            deployment.spawn(service["command"][0], *map(here, service["command"]))
        assert Workload(deployment).run([{"type": "evaluate"}]).after.top1 > 0.5
        assert healthy(api) and healthy(worker)
        assert deployment.stop() == [0, 0]


def test_torchs_threads_do_not_spin_in_jobs(service, work):
    assert service.fork_server().environ()["OMP_WAIT_POLICY"] == "PASSIVE"


def test_streams_are_limited_and_end_when_their_caller_loses_access(tmp_path):
    with Deployment(tmp_path, max_event_streams=2) as deployment, ExitStack() as stack:
        client, http = deployment.start_api("--no-worker").client, deployment.http
        model = client.add_model(architecture="mlp")
        ending, idle = (client.submit([{"type": "analyze"}], model=model) for _ in range(2))

        def follow(job):
            return stack.enter_context(http.stream("GET", f"/v1/jobs/{job.id}/events/stream"))

        first, second = (follow(job).iter_text() for job in (ending, idle))
        assert "Queued" in next(first) and "Queued" in next(second)
        assert follow(idle).status_code == 429
        client.cancel(ending)
        assert "event: end" in "".join(first)
        with deployment.database.write() as db:
            keys.create(db, "default")  # from now on, a call without one is refused
        assert "".join(second) == ""
