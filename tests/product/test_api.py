"""The OpenAPI document's examples, and reports and CSV over HTTP."""

import csv
import io
import json
import re
from pathlib import Path

import psutil
import pytest

from secateur.client import Client, FailedError
from secateur.spec.events import Point
from secateur.spec.service import DatasetUpload, JobRequest, ModelUpload
from secateur.store import journal, previews
from secateur_app import examples
from tests.product.kit import NAME, PRUNE, shortened
from tests.service.deployment import Deployment
from tests.service.workload import NET


def examples_of(service, path):
    operation = service.http.get("/openapi.json").json()["paths"][path]["post"]
    listed = operation["requestBody"]["content"]["application/json"]["examples"]
    return {name: example["value"] for name, example in listed.items()}


@pytest.mark.parametrize("step", [step for step in examples.STEPS if step != "merge_tokens"])
def test_the_example_of_each_step_runs_and_has_a_report(service, uploads, step):
    body = examples_of(service, "/v1/jobs")[step]
    if step == "drop_blocks":
        resnet = {"architecture": "cifar_resnet20", "num_classes": 4, "input_size": [3, 12, 12]}
        uploads = {**uploads, "model": service.client.add_model(**resnet)}
    job = service.client.submit(list(map(shortened, body["steps"])), **uploads)
    assert service.client.wait(job).steps[-1].type == step
    report = service.http.get(f"/v1/jobs/{job.id}/report")
    assert report.headers["content-type"] == "text/html; charset=utf-8"
    assert f"<h3>{step} <small>" in report.text
    section = {"compress": "frontier", "condense": "condensed", "prune": "widths"}.get(
        step, "steps"
    )
    assert f'<section id="{section}">' in report.text


def test_the_other_examples_are_valid(service):
    """They are not sent, since some would download, and one needs a ViT."""
    JobRequest.parse(examples_of(service, "/v1/jobs")["merge_tokens"])
    for options in examples_of(service, "/v1/datasets").values():
        DatasetUpload.parse(options).check_source(has_file=False)
    for options in examples_of(service, "/v1/models").values():
        ModelUpload.parse(options).check_source(has_file=False)


def test_the_examples_of_errors_are_what_the_service_says(tmp_path):
    with Deployment(tmp_path, max_queued_jobs=3) as deployment:
        http, client = deployment.start_api("--no-worker").http, deployment.client
        data = http.post("/v1/datasets", files={"file": ("a", b"data")}).json()
        model, once = client.add_model(**NET).id, {"Idempotency-Key": "once"}
        job = {"model": model, "steps": [{"type": "analyze"}]}
        http.post("/v1/jobs", json=job, headers=once)
        answers = [
            http.post("/v1/jobs", json={"steps": [{"type": "prune", "budgte": 1}]}),
            http.get(f"/v1/jobs/{examples.JOB_ID}"),
            http.delete(f"/v1/models/{model}"),
            http.post("/v1/jobs", json={**job, "seed": 1}, headers=once),
            http.get("/v1/jobs", headers={"Authorization": "Bearer wrong"}),
            http.get("/v1/jobs", headers={"Host": "example.invalid"}),
            http.get("/v1/jobs", headers={"Origin": "http://example.invalid"}),
            http.put("/v1/jobs"),
            http.post("/v1/jobs", content=bytes(2**22 + 1)),
            http.get(f"/v1/datasets/{data['id']}/files/a", headers={"Range": "bytes=9-"}),
            http.post("/v1/jobs", json=job),
        ]
        problem = http.get("/openapi.json").json()["components"]["responses"]["Problem"]
    shown = problem["content"]["application/problem+json"]["examples"]
    for answer in answers:
        body = json.loads(re.sub(r"job_\w{26}", examples.JOB_ID, answer.text))
        assert body == shown[body["code"]]["value"]
    assert len({answer.json()["code"] for answer in answers}) == len(answers)


def test_series_come_as_csv(service, uploads):
    job = service.client.submit([{"type": "train", "epochs": 2, "batch_size": 32}], **uploads)
    service.client.wait(job)
    points = list(service.client.metrics(job))
    with service.database.write() as db:
        odd = Point(0, 99, {"=1+1": -2.5, 'a,"猫"\n': None})
        journal.write_points(db, job.id, len(points), [odd])
    answer = service.http.get(f"/v1/jobs/{job.id}/metrics.csv")
    *rows, last = csv.DictReader(io.StringIO(answer.text))
    assert [(int(row["iteration"]), float(row["loss"])) for row in rows] == [
        (point.iteration, point.values["loss"]) for point in points
    ]
    assert (last["'=1+1"], last['a,"猫"\n'], last["loss"]) == ("-2.5", "", "")


def test_a_report_outlives_its_models_and_goes_with_its_job(service, uploads, tmp_path):
    client = service.client
    job = client.submit([PRUNE], name=NAME, **uploads)
    client.delete(client.wait(job).model)
    page = client.report(job, tmp_path).read_text("utf-8")
    assert 'id="classes"' in page and 'id="files"' not in page and NAME not in page
    client.delete(job)
    assert service.http.get(f"/v1/jobs/{job.id}/report").status_code == 404
    assert not service.rows("select job_id from exhibits where job_id = :id", job.id)

    maps = Path(f"/proc/{service.api.pid}/maps").read_text()
    assert "libtorch" not in maps and "numpy" not in maps
    assert psutil.Process(service.api.pid).memory_info().rss < 200e6


def test_a_failed_job_s_report_says_why(service, uploads):
    job = service.client.submit([{**PRUNE, "exclude": ["<b>"]}], **uploads)
    with pytest.raises(FailedError, match="matches no layer"):
        service.client.wait(job)
    page = service.http.get(f"/v1/jobs/{job.id}/report").text
    assert "<h1>This job failed</h1>" in page and "&lt;b&gt;&#39; matches no layer" in page
    assert "**This job failed**" in service.client.summary(job)


def test_another_project_sees_none_of_it(tmp_path):
    with Deployment(tmp_path) as deployment:
        ours, theirs = (
            deployment.command("keys", "create", "--project", name).stdout.strip() for name in "ab"
        )
        with Client(deployment.start_api("--no-worker").url, ours) as client:
            job = client.submit([{"type": "analyze"}], model=client.add_model(**NET)).id
        with deployment.database.write() as db:
            previews.add(db, job, {"format": 1})

        def get(path, key):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            return deployment.http.get(path, headers=headers)

        for path in (f"/v1/jobs/{job}/report", f"/v1/jobs/{job}/metrics.csv"):
            assert [get(path, key).status_code for key in (ours, theirs, None)] == [200, 404, 401]
        shown = [get(f"/ui/exhibits/{job}", key).json() for key in (ours, theirs, None)]
        assert (shown[0], shown[1], shown[2]["code"]) == ({"format": 1}, {}, "unauthorized")
