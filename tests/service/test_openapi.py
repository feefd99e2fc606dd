"""Schemathesis against the OpenAPI document. No worker runs, so nothing it names is fetched."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.deployment import Deployment
from tests.service.workload import NET

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"

# Real ids, so that requests get past the 404s. The job has ended, and so its stream ends.
CONFIG = """
[[operations]]
include-path-regex = "^/v1/jobs/"
exclude-method = "DELETE"
parameters = {{ "path.id" = "{job}" }}

[[operations]]
include-path-regex = "^/v1/datasets/"
exclude-method = "DELETE"
parameters = {{ "path.id" = "{dataset}", "path.name" = "data" }}

[[operations]]
include-name = "POST /v1/jobs"
parameters = {{ "body.model" = "{model}", "body.dataset" = "{dataset}" }}
"""


def test_no_request_gives_a_server_error(tmp_path, backing):
    with Deployment(tmp_path, backing) as deployment:
        client = deployment.start_api("--no-worker").client
        (tmp_path / "data").write_bytes(b"data")
        model, dataset = client.add_model(**NET), client.add_dataset(tmp_path / "data")
        job = client.cancel(client.submit([{"type": "analyze"}], model=model))
        config = CONFIG.format(model=model.id, dataset=dataset.id, job=job.id)
        (tmp_path / "schemathesis.toml").write_text(config)
        command = [Path(sys.executable).with_name("st"), "run", f"{deployment.url}/openapi.json"]
        command += [
            "--checks",
            CHECKS,
            "--phases",
            "fuzzing",
            "--max-examples",
            "20",
            "--seed",
            "0",
        ]
        command += ["--suppress-health-check", "all", "--generation-database", "none"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert run.returncode == 0, run.stdout[-6000:] + run.stderr
        assert not [line for line in deployment.log() if "exception" in line]
