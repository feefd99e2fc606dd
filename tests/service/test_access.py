"""Keys, projects, and the service without keys."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from secateur.client import Client
from secateur.store import keys
from secateur_app import examples
from tests.service.deployment import Deployment
from tests.service.workload import NET


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, backing):
    with Deployment(tmp_path_factory.mktemp("keyed"), backing) as deployment:
        deployment.start_api("--no-worker")
        secrets = [deployment.command("keys", "create", "--project", name) for name in "ab"]
        yield deployment, *(made.stdout.strip() for made in secrets)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def call(deployment, method, url, key):
    body = {"name": "renamed"} if method == "PATCH" else None
    return deployment.http.request(method, url, json=body, headers=bearer(key))


def routes(deployment):
    for path, operations in deployment.http.get("/openapi.json").json()["paths"].items():
        if path.startswith("/v1/"):
            yield from ((method.upper(), path) for method in operations)


def test_every_route_needs_a_key(keyed):
    deployment, *_ = keyed
    for method, path in routes(deployment):
        for headers in ({}, bearer("sct_wrong"), {"Authorization": "Basic YTpi"}):
            response = deployment.http.request(method, path, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_no_route_reaches_another_project(keyed, tmp_path):
    deployment, mine, theirs = keyed
    (tmp_path / "f").write_bytes(b"private")
    with Client(deployment.url, mine) as client:
        model, dataset = client.add_model(tmp_path / "f"), client.add_dataset(tmp_path / "f")
        job = client.submit([{"type": "evaluate"}], model=model, dataset=dataset)
        ids = {"models": model.id, "datasets": dataset.id, "jobs": job.id}
        for method, path in routes(deployment):
            url = path.format(id=ids.get(path.split("/")[2]), name="f")
            response = call(deployment, method, url, theirs)
            if "{id}" in path:
                assert response.status_code == 404, (method, path)
            elif method == "GET":
                assert response.json()["data"] == [], path
        assert client.job(job).status == "queued"

        # The same addresses are good with the right key, so those 404s were for the key's sake.
        client.cancel(job)
        for method, path in sorted(routes(deployment), key=lambda route: route[0] == "DELETE"):
            if "{id}" in path and method != "DELETE":
                url = path.format(id=ids[path.split("/")[2]], name="f")
                assert call(deployment, method, url, mine).is_success

    with Client(deployment.url, theirs) as client:
        own = {
            "model": client.add_model(**NET).id,
            "dataset": client.add_dataset(source="mnist").id,
        }
    for foreign in (
        {"model": model.id},
        {"dataset": dataset.id},
        {"steps": [{"type": "distill", "teacher": model.id}]},
        {"steps": [{"type": "mask", "during": {"type": "distill", "teacher": model.id}}]},
    ):
        body = {"steps": [{"type": "train"}], **own, **foreign}
        assert (
            deployment.http.post("/v1/jobs", json=body, headers=bearer(theirs)).status_code == 404
        )


def test_a_key_may_be_read_only_and_may_expire(keyed):
    deployment, *_ = keyed
    flags = ["--project", "a", "--read-only", "--days", "1"]
    key = deployment.command("keys", "create", *flags).stdout.strip()
    for method, path in routes(deployment):
        status = call(deployment, method, path, key).status_code
        assert status in ((200, 404) if method in ("GET", "HEAD") else (403,)), (method, path)
    for hours, status in ((23, 200), (2, 401)):
        deployment.rows(f"UPDATE keys SET expires_at = expires_at - {hours * 3600}", None)
        assert call(deployment, "GET", "/v1/jobs", key).status_code == status
    assert "\texpired\tread-only\tuntil " in deployment.command("keys", "list").stdout


def test_records_are_renamed(keyed):
    deployment, key, _ = keyed
    with Client(deployment.url, key) as client:
        model = client.add_model(**NET, name="first")
        job = client.submit([{"type": "analyze"}], model=model, name="first")
        for record, listing in ((model, client.models), (job, client.jobs)):
            client.rename(record, "Zwölfte")
            assert [(r.id, r.name) for r in listing(name="ZWÖLF")] == [(record.id, "Zwölfte")]
            client.rename(record, None)
            assert not [*listing(name="zwölf"), *listing(name="first")]


def test_the_operator_limits_a_project(keyed):
    deployment, *_ = keyed
    with deployment.database.write() as db:
        _, key = keys.create(db, "limited")
    flags = ["--weight", "0.5", "--max-running", "none", "--max-stored", "1kB"]
    assert deployment.command("projects", "set", "limited", *flags).returncode == 0
    for size, status in ((900, 202), (200, 507)):
        files = {"file": ("a", bytes(size))}
        answer = deployment.http.post("/v1/datasets", files=files, headers=bearer(key))
        assert answer.status_code == status
    assert (507, answer.json()["detail"]) == examples.PROBLEMS[answer.json()["code"]]
    assert "limited\t0.5\t0\tnone\t900\t1000\n" in deployment.command("projects", "list").stdout


def test_polls_that_share_a_query_are_each_judged_alone(keyed):
    deployment, mine, theirs = keyed
    with Client(deployment.url, mine) as client:
        job = client.submit([{"type": "analyze"}], model=client.add_model(**NET))

    def poll(key):
        return deployment.http.get(f"/v1/jobs/{job.id}", headers=bearer(key)).status_code

    with ThreadPoolExecutor(12) as pool:
        psutil.Process(deployment.api.pid).suspend()  # so that they pile up, and arrive together
        statuses = pool.map(poll, [mine, theirs, "wrong"] * 8)
        time.sleep(0.5)
        psutil.Process(deployment.api.pid).resume()
        assert list(statuses) == [200, 404, 401] * 8


def test_idempotency_keys_belong_to_a_project(keyed):
    deployment, *secrets = keyed
    sent = [{**bearer(key), "Idempotency-Key": "same"} for key in secrets]
    made = {deployment.http.post("/v1/models", json=NET, headers=h).json()["id"] for h in sent}
    assert len(made) == 2


def test_the_life_of_a_key(tmp_path):
    with Deployment(tmp_path) as deployment:
        refused = deployment.command("serve", "--host", "0.0.0.0", "--port", str(deployment.port))
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "secateur keys create" in refused.stderr

        def status(headers=None):
            return deployment.http.get("/v1/models", headers=headers).status_code

        deployment.start_api("--no-worker")
        model = deployment.client.add_model(**NET)
        for host in ("localhost:1", "[::1]:1", "127.0.0.1"):
            assert status({"Host": host}) == 200
        assert status({"Origin": deployment.url}) == 200
        for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com", "[", ""):
            assert status({"Host": host}) == 403
        for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
            assert status({"Origin": origin}) == 403

        key = deployment.command("keys", "create").stdout.strip()
        assert (status(), status({**bearer(key), "Host": "example.com"})) == (401, 200)
        assert deployment.http.get(f"/v1/models/{model.id}", headers=bearer(key)).is_success
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert key.encode() not in stored

        listed = deployment.command("keys", "list").stdout
        (key_id,) = re.findall(r"^(key_\w+)\tdefault\t.*\tactive$", listed, re.MULTILINE)
        assert deployment.command("keys", "revoke", key_id).returncode == 0
        assert (status(), status(bearer(key))) == (401, 401)
