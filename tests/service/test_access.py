"""Keys, projects, and the service without keys."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from secateur.client import Client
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
            response = deployment.http.request(method, url, headers=bearer(theirs))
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
                assert deployment.http.request(method, url, headers=bearer(mine)).is_success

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
    deployment, *keys = keyed
    sent = [{**bearer(key), "Idempotency-Key": "same"} for key in keys]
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
