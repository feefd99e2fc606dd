"""Inputs by URL, and webhooks. Both reach only what the operator lists."""

import base64
import hashlib
import hmac
import json
import time

import pytest

from secateur.client import FailedError, ServiceError
from secateur.spec.errors import InvalidRequestError
from secateur.store import jobs, outbox, projects, tables, urls
from secateur.store.backends import Store
from secateur.store.errors import SettingsError
from secateur.store.settings import ServiceSettings
from secateur_app import webhooks
from tests.service.records import submit
from tests.service.servers import until

PREFIXES = ["https://files.example/models", "s3://bucket/team/", "http://hooks.example:8080"]


@pytest.mark.parametrize(
    "url",
    [
        "https://files.example/models/a/b.pt?signature=x",
        "https://FILES.example:443/models",
        "https://files.example/other/../models/a.pt",
        "s3://bucket/team/data.zip",
        "http://hooks.example:8080/",
    ],
)
def test_urls_under_a_prefix_are_allowed_and_by_default_none_is(url):
    urls.check("url", url, PREFIXES)
    with pytest.raises(InvalidRequestError, match="SECATEUR_ALLOWED_URLS"):
        urls.check("url", url, ServiceSettings.model_fields["allowed_urls"].default)


@pytest.mark.parametrize(
    "url",
    [
        "https://files.example/models-private/a.pt",
        "https://files.example/models%2Fa.pt",
        "https://files.example/models/../a.pt",
        "https://files.example/models/%2e%2e/a.pt",
        "https://files.example/models/..%5Ca.pt",
        "https://files.example/models/..;/a.pt",
        "https://files.example.other.example/models/a.pt",
        "https://files.example@other.example/models/a.pt",
        "https://files.example:444/models/a.pt",
        "http://files.example/models/a.pt",
        "http://hooks.example:80801/",
        "s3://bucket/team2/data.zip",
        "s3://bucket-2/team/data.zip",
        "file:///models/a.pt",
        "https://[/",
        "https://xn--/",
    ],
)
def test_urls_that_only_look_so_are_refused(url):
    with pytest.raises(InvalidRequestError, match=r"^url: "):
        urls.check("url", url, PREFIXES)


@pytest.mark.parametrize("prefix", ["files.example", "https://", "https://a:b/", "ftp://a/"])
def test_a_prefix_that_is_no_url_stops_the_service(prefix):
    with pytest.raises(SettingsError, match="SECATEUR_ALLOWED_URLS"):
        ServiceSettings.load(allowed_urls=prefix)


def test_a_job_runs_on_inputs_that_the_service_fetches(work, web):
    model = work.download(work.trained, "model.safetensors").read_bytes()
    web.files["/allowed/v1/my%20net.safetensors"] = model
    web.redirects["/allowed/latest.safetensors"] = "v1/my%20net.safetensors?signature=1"
    if servers := work.deployment.servers:
        servers.s3.client(servers.s3.url("shared")).put("a b.npz", work.data_file)
        url = servers.s3.url("shared/a%20b.npz")
    else:
        web.files["/allowed/a%20b.npz"] = work.data_file.read_bytes()
        url = f"{web.allowed}/a%20b.npz?signature=1"
    inputs = {
        "model": work.client.add_model(url=f"{web.allowed}/latest.safetensors"),
        "dataset": work.client.add_dataset(url=url),
    }
    steps = [{"type": "evaluate"}]
    assert work.run(steps, **inputs).after.loss == work.run(steps).after.loss
    dataset = work.client.dataset(inputs["dataset"])
    assert dataset.name == "a b.npz"
    assert work.download(dataset.id, "a b.npz").read_bytes() == work.data_file.read_bytes()
    with pytest.raises(FailedError, match="could not be downloaded"):
        work.client.ready(work.client.add_dataset(url=url.replace("a%20b", "absent")))


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
@pytest.mark.parametrize(
    ("name", "words"),
    [("away", "redirect.*SECATEUR_ALLOWED_URLS"), ("loop", "do not end"), ("large", "UPLOAD_SIZE")],
)
def test_a_download_keeps_to_the_list_and_the_limit(work, web, name, words):
    web.redirects |= {"/allowed/away": f"{web.url}/private", "/allowed/loop": "loop"}
    web.files["/allowed/large"] = bytes(100_000_001)
    with pytest.raises(FailedError, match=words):
        work.client.ready(work.client.add_dataset(url=f"{web.allowed}/{name}"))
    assert "/private" not in web.calls


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_what_is_not_listed_is_refused_at_once(work, web):
    url = f"{web.url}/private"
    for call in (work.client.add_model, work.client.add_dataset):
        with pytest.raises(ServiceError, match=r"^url: .*SECATEUR_ALLOWED_URLS"):
            call(url=url)
        with pytest.raises(ServiceError, match="`file`"):
            call(work.data_file, url=web.allowed)
    with pytest.raises(ServiceError, match=r"^webhook: .*SECATEUR_ALLOWED_URLS"):
        work.submit([{"type": "evaluate"}], webhook=url)


def test_the_end_of_a_job_is_announced_and_signed(work, web, backing):
    path = f"/allowed/hook/{bool(backing)}"
    fields = {"webhook": web.url + path, "name": "猫", "require": {"size_mb": 1e-6}}
    job = work.submit([{"type": "evaluate"}], **fields)
    ((headers, body),) = until(lambda: web.calls[path])

    secret = work.deployment.command("projects", "secret", "default").stdout.strip()
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    digest = hmac.new(base64.b64decode(secret[len("whsec_") :]), signed, hashlib.sha256).digest()
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
    assert abs(int(headers["webhook-timestamp"]) - time.time()) < 300
    event = json.loads(body)
    assert event["type"] == "job.succeeded"
    assert [event["data"][key] for key in ("id", "name", "accepted")] == [job, "猫", False]


def test_a_webhook_is_sent_until_it_is_taken_whichever_process_sends_it(store, web, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    paths = {name: f"/allowed/{tables.new_id(name)}" for name in ("flaky", "gone", "moved")}
    web.statuses |= {paths["flaky"]: [500, 404], paths["gone"]: [410]}
    web.redirects[paths["moved"]] = f"{web.url}/private"
    for path in paths.values():
        job = submit(store, webhook=web.url + path)
        with store.write() as db:
            jobs.cancel(db, "p", job)
            jobs.delete(db, "p", job)

    def calls_after(seconds, sender):
        with store.write() as db:
            db.execute(tables.outbox.update().values(due=tables.outbox.c.due - seconds))
        webhooks.send_due(sender)
        return [len(web.calls[path]) for path in paths.values()]

    with store.write() as db:
        outbox.take(db, 3, seconds=1000)  # by a process that then dies
    later = Store(store.settings.model_copy(update={"allowed_urls": [web.allowed]}))
    assert calls_after(0, later) == [0, 0, 0]
    assert calls_after(1000, later) == [1, 1, 1]
    assert calls_after(1000, store) == [1, 1, 1]  # which allows no URL
    assert calls_after(0, later) == [1, 1, 1]
    assert calls_after(1000, later) == [2, 1, 2]
    assert calls_after(1000, later) == [3, 1, 3]
    assert calls_after(1000, later) == [3, 1, 4]
    assert len({(h["webhook-id"], body) for h, body in web.calls[paths["flaky"]]}) == 1

    with store.write() as db:
        db.execute(tables.outbox.update().values(attempts=outbox.MAX_ATTEMPTS - 1))
    assert [calls_after(10_000, later)[-1] for _ in range(2)] == [5, 5]
    assert "/private" not in web.calls
    later.database.engine.dispose()


def test_each_project_has_a_secret_of_its_own(store):
    with store.write() as db:
        for name in "ab":
            projects.ensure(db, name)
        first, second, again = (projects.webhook_secret(db, name) for name in "aba")
    assert first == again != second
