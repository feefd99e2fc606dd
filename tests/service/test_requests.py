"""The API on its own: what it accepts, what it refuses, and how it sends files."""

import hashlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.deployment import Deployment
from tests.service.servers import until
from tests.service.workload import NET

CONTENT = bytes(range(256)) * 40_000  # several chunks, and more than one part on S3
ETAG = f'"{hashlib.sha256(CONTENT).hexdigest()}"'
LIMITS = {"max_upload_size": "16MiB", "max_json_size": "64KiB", "max_queued_jobs": 150}


@pytest.fixture(scope="module")
def api(tmp_path_factory, backing):
    with Deployment(tmp_path_factory.mktemp("api"), backing, **LIMITS) as deployment:
        yield deployment.start_api("--no-worker")
        assert not [line for line in deployment.log() if "exception" in line]


@pytest.fixture(scope="module")
def model(api):
    return api.client.add_model(**NET).id


@pytest.fixture(scope="module")
def file_url(api):
    upload = api.http.post("/v1/datasets", files={"file": ("data.zip", CONTENT)}).json()
    return f"/v1/datasets/{upload['id']}/files/data.zip"


def assert_problem(response, status, code, *words):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    for word in words:
        assert word in problem["detail"]


def spooled(api):
    return list((api.home() / "spool").glob("*"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('"steps": [{"type": "prune", "budgett": {}}]', ["steps[0]", "did you mean 'budget'"]),
        ('"steps": [{"type": "prune", "budget": {"macs": 50}}]', ["budget.macs", "0.5 for 50%"]),
        ('"steps": [{"type": "prune", "budget": {"macs": NaN}}]', ["budget.macs", "0.5"]),
        ('"steps": [{"type": "train", "lr": 1e999}]', ["steps[0].train.lr"]),
        ('"steps": [{"type": "evaluate"}]', ["dataset", "steps[0]"]),
        ('"steps": [{"type": "shrink"}]', ["steps[0]", "'prune'"]),
        ('"steps": []', ["steps"]),
        (f'"steps": {json.dumps([{"type": "analyze"}] * 65)}', ["steps", "64"]),
        ('"steps": [{"type": "analyze"}], "seed": -1', ["seed"]),
        ('"steps": [{"type": "analyze"}], "name": "a\\u0000b"', ["name"]),
        ('"steps": [{"type": "analyze"}], "name": "\\ud800"', ["not valid JSON"]),
        ('"steps": ' + "[" * 40 + "]" * 40, ["deeper"]),
        ('"steps": ' + "[" * 20_000, ["deeper"]),
        ('"steps": ', ["not valid JSON", "column"]),
    ],
    ids=range(14),
)
def test_a_bad_job_is_refused_by_field(api, model, body, words):
    response = api.http.post("/v1/jobs", content=f'{{"model": "{model}", {body}}}')
    assert_problem(response, 422, "invalid_request", *words)


def test_an_unknown_input_is_named_and_leaves_no_job(api, model, file_url):
    before = len(list(api.client.jobs()))
    job = {"model": model, "dataset": file_url.split("/")[3]}
    response = api.http.post(
        "/v1/jobs", json={**job, "steps": [{"type": "distill", "teacher": "x"}]}
    )
    assert_problem(response, 404, "not_found", "teacher: ")
    response = api.http.post(
        "/v1/jobs", json={**job, "dataset": model, "steps": [{"type": "train"}]}
    )
    assert_problem(response, 404, "not_found", "dataset: ")
    assert len(list(api.client.jobs())) == before


def test_other_errors_are_problems_too(api):
    assert_problem(api.http.get("/v1/nothing"), 404, "not_found")
    assert_problem(api.http.put("/v1/jobs"), 405, "method_not_allowed")
    assert_problem(api.http.get("/v1/jobs/%00/events/stream"), 404, "not_found")
    assert_problem(api.http.get("/v1/jobs?limit=0"), 422, "invalid_request", "limit")


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"file": (None, "model.pth")}, ["file=@"]),
        ({"file": ("a", b"1"), "architecture": (None, "x")}, ["'architecture'", "options"]),
        ([("file", ("a", b"1")), ("file", ("b", b"2"))], ["one `file`"]),
        ({"file": ("a", b"1"), "options": (None, "{'a': 1}")}, ["options is not valid JSON"]),
        ({"file": ("a", b"1"), "options": (None, '{"meen": [1]}')}, ["did you mean 'mean'"]),
        ({"options": (None, "{}")}, ["architecture"]),
    ],
)
def test_a_bad_form_is_refused_and_leaves_nothing(api, form, words):
    before = api.blobs()
    assert_problem(api.http.post("/v1/models", files=form), 422, "invalid_request", *words)
    assert (api.blobs(), spooled(api)) == (before, [])


def test_things_by_name_need_no_file(api):
    pretrained = {"architecture": "timm:resnet18.a1_in1k", "pretrained": True}
    for body in (pretrained, {"options": pretrained}):
        assert api.http.post("/v1/models", json=body).json()["options"] == pretrained
    assert api.client.add_dataset(source="cifar10").status == "checking"
    assert_problem(api.http.post("/v1/datasets", json={}), 422, "invalid_request", "source")


@pytest.mark.parametrize(
    ("given", "kept"),
    [("../../up.zip", "up.zip"), ("..", "upload"), ("数据 #1.zip", "数据 #1.zip")],
)
def test_file_names(api, tmp_path, given, kept):
    upload = api.http.post("/v1/datasets", files={"file": (given, b"abc")}).json()
    assert list(upload["files"]) == [kept]
    assert api.client.download(upload["id"], kept, tmp_path).read_bytes() == b"abc"


def test_sizes_are_limited_whether_or_not_they_are_declared(api):
    large = b" " * 70_000
    for content in (large, iter([large])):
        assert_problem(api.http.post("/v1/jobs", content=content), 413, "too_large", "JSON_SIZE")
    request = api.http.build_request("POST", "/v1/datasets", files={"file": ("a", CONTENT * 2)})
    headers = {"Content-Type": request.headers["Content-Type"]}
    for content in (request.read(), iter([request.read()])):
        response = api.http.post("/v1/datasets", content=content, headers=headers)
        assert_problem(response, 413, "too_large", "UPLOAD_SIZE")
    assert not spooled(api)


def test_a_broken_upload_leaves_nothing(api):
    before = api.blobs(), list(api.client.datasets())
    request = api.http.build_request("POST", "/v1/datasets", files={"file": ("a", CONTENT)})
    half = request.read()[: len(CONTENT) // 2]
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(f"POST /v1/datasets HTTP/1.1\r\n{head}\r\n".encode() + half)
        until(lambda: spooled(api))
    until(lambda: not spooled(api))
    headers = {"Content-Type": request.headers["Content-Type"]}
    response = api.http.post("/v1/datasets", content=half, headers=headers)
    assert_problem(response, 422, "invalid_request", "boundary")
    assert (api.blobs(), list(api.client.datasets())) == before


def test_a_full_disk_leaves_nothing(api):
    before, process = api.blobs(), psutil.Process(api.api.pid)
    # A limit on the size of its files stands in for the disk, and fails a write in the same way.
    usual = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (len(CONTENT) - 1, usual[1]))
    response = api.http.post("/v1/datasets", files={"file": ("a", CONTENT)})
    process.rlimit(resource.RLIMIT_FSIZE, usual)
    assert_problem(response, 507, "storage_full")
    assert (api.blobs(), spooled(api)) == (before, [])


def test_a_repeated_request_makes_one_job(api, model):
    def post(seed):
        job = {"model": model, "steps": [{"type": "analyze"}], "seed": seed}
        return api.http.post("/v1/jobs", json=job, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(8) as pool:
        assert len({response.json()["id"] for response in pool.map(post, [1] * 8)}) == 1
    assert_problem(post(2), 422, "idempotency_key_reused")


def test_a_repeated_upload_is_kept_once(api):
    before, sent = (
        api.blobs(),
        {"files": {"file": ("a", b"1")}, "headers": {"Idempotency-Key": "up"}},
    )
    assert len({api.http.post("/v1/datasets", **sent).json()["id"] for _ in range(2)}) == 1
    until(lambda: len(api.blobs() - before) == 1)


def test_a_queued_job_says_what_it_waits_for(api, model):
    def wait_of(**fields):
        return api.client.submit([{"type": "analyze"}], model=model, **fields).waiting_for

    assert wait_of().startswith("a worker; none is online")
    assert wait_of(device="cuda", devices=2) == "a worker with 2 GPUs; none is online"
    assert wait_of(device="cpu", target={"device": "cuda"}) == "a worker with a GPU; none is online"


def test_a_whole_download(api, file_url):
    response, head = api.http.get(file_url), api.http.head(file_url)
    assert (response.content, response.headers["etag"]) == (CONTENT, ETAG)
    assert (head.content, int(head.headers["content-length"])) == (b"", len(CONTENT))
    assert api.http.get(file_url, headers={"If-None-Match": ETAG}).status_code == 304
    assert_problem(api.http.get(file_url + "p"), 404, "not_found")


@pytest.mark.parametrize(
    ("span", "part"),
    [
        ("0-0", slice(0, 1)),
        ("5-3000000", slice(5, 3_000_001)),
        ("10000000-", slice(10_000_000, None)),
        ("-7", slice(-7, None)),
        ("9-99999999999", slice(9, None)),
    ],
)
def test_ranges(api, file_url, span, part):
    response = api.http.get(file_url, headers={"Range": f"bytes={span}", "If-Range": ETAG})
    start, stop, _ = part.indices(len(CONTENT))
    assert (response.status_code, response.content) == (206, CONTENT[part])
    assert response.headers["content-range"] == f"bytes {start}-{stop - 1}/{len(CONTENT)}"


def test_ranges_that_cannot_be_served(api, file_url):
    response = api.http.get(file_url, headers={"Range": f"bytes={len(CONTENT)}-"})
    assert_problem(response, 416, "range_not_satisfiable")
    assert response.headers["content-range"] == f"bytes */{len(CONTENT)}"
    for headers in ({"Range": "bytes=0-1", "If-Range": '"old"'}, {"Range": "bytes=0-1,5-6"}):
        assert api.http.head(file_url, headers=headers).status_code == 200


def test_outages_give_503_and_pass(api, model, file_url):
    def upload():
        return api.http.post("/v1/datasets", files={"file": ("a", b"1")})

    def outage(part, stop, start, *calls):
        stop()
        try:
            for response in (api.http.get("/readyz"), *(call() for call in calls)):
                assert_problem(response, 503, "unavailable")
                assert response.headers["retry-after"]
            assert api.http.get("/readyz").json()["detail"] == f"not answering: {part}"
            assert api.http.get("/healthz").is_success and api.http.get("/metrics").is_success
        finally:
            start()
        until(
            lambda: all(call().is_success for call in calls) and api.http.get("/readyz").is_success
        )

    on_files = (upload, lambda: api.http.get(file_url))
    if not api.servers:
        blobs, away = api.home() / "blobs", api.home() / "away"
        outage("storage", lambda: blobs.rename(away), lambda: away.rename(blobs), *on_files)
        return
    redis, postgres, s3 = api.servers.all
    outage("storage", s3.stop, s3.start, *on_files)
    outage("database", postgres.stop, postgres.start, upload, lambda: api.http.get("/v1/jobs"))

    def freeze_redis():
        psutil.Process(redis.process.pid).suspend()
        assert api.client.submit([{"type": "analyze"}], model=model).status == "queued"

    outage("broker", freeze_redis, psutil.Process(redis.process.pid).resume)


def test_pages_and_the_limit_on_queued_jobs(api, model):
    job = {"model": model, "steps": [{"type": "analyze"}]}
    made = []
    while (response := api.http.post("/v1/jobs", json=job)).is_success:
        made.insert(0, response.json()["id"])
    assert_problem(response, 429, "queue_full", "150")
    assert_problem(api.http.post("/v1/models", json=NET), 429, "queue_full")
    assert [info.id for info in api.client.jobs()][: len(made)] == made

    for job_id in made:
        api.client.cancel(job_id)
    api.client.delete(made[0])  # a page may start after something that is gone
    page = api.http.get("/v1/jobs", params={"after": made[0], "limit": 2}).json()
    assert ([info["id"] for info in page["data"]], page["has_more"]) == (made[1:3], True)
    assert [info.id for info in api.client.jobs("cancelled")] == made[1:]
