"""The client, through a proxy that breaks its connections."""

import os
import select
import socket
import threading
from contextlib import suppress

import pytest

from secateur.client import Client, FailedError, ServiceError
from secateur.spec.errors import InvalidRequestError
from secateur.spec.pruning import Analyze
from tests.service.deployment import Deployment
from tests.service.servers import free_port
from tests.service.workload import NET


class Proxy:
    """Drops a connection once `cuts[0]` bytes of answers have passed, for each of `cuts`."""

    def __init__(self, port):
        self.listener, self.port, self.cuts, self.passed = (
            socket.create_server(("127.0.0.1", 0)),
            port,
            [],
            0,
        )
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            near, _ = self.listener.accept()
            with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.port)) as far:
                self.relay(near, far)

    def relay(self, near, far):
        while True:
            source = select.select([near, far], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            if source is far:
                self.passed += len(data)
                if self.cuts and self.passed > self.cuts[0]:
                    del self.cuts[0]
                    return
            (far if source is near else near).sendall(data)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("client")) as deployment:
        yield deployment.start_api("--no-worker")


@pytest.fixture
def flaky(api):
    proxy = Proxy(api.port)
    with Client(proxy.url) as client:
        yield proxy, client


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "data.bin").write_bytes(os.urandom(3_000_000))
    return path


def test_a_lost_answer_makes_nothing_twice(api, flaky, file):
    proxy, client = flaky
    seen = []
    proxy.cuts = [0, 0]
    model = client.add_model(file, on_progress=lambda done, total: seen.append(done / total))
    proxy.cuts = [0, 0]
    job = client.submit([Analyze(align=2)], model=model)
    assert ([m.id for m in client.models()], [j.id for j in client.jobs()]) == (
        [model.id],
        [job.id],
    )
    assert (job.steps[0]["align"], seen[-1]) == (2, 1)

    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0)
    client.cancel(job)
    with pytest.raises(FailedError, match="cancelled"):
        client.wait(job)
    proxy.cuts = [0]
    client.delete(job)
    with pytest.raises(ServiceError) as missing:
        client.delete(job)
    assert (missing.value.status, missing.value.code) == (404, "not_found")


def test_a_download_goes_on_from_where_it_broke(flaky, file, tmp_path):
    proxy, client = flaky
    dataset = client.add_dataset(file)
    proxy.cuts = [1_000_000, 2_000_000]
    assert client.download(dataset, file.name, tmp_path / "copy").read_bytes() == file.read_bytes()
    assert not proxy.cuts
    assert proxy.passed < 3_500_000


def test_a_damaged_download_replaces_nothing(api, file, tmp_path):
    before = api.blobs()
    dataset = api.client.add_dataset(file)
    (key,) = api.blobs() - before
    (api.home() / "blobs" / key).write_bytes(bytes(3_000_000))
    original = file.read_bytes()
    with pytest.raises(ServiceError, match="damaged"):
        api.client.download(dataset, file.name, tmp_path)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], original)


def test_mistakes_get_one_clear_line(api, tmp_path):
    with pytest.raises(ServiceError, match="is `secateur serve` running"):
        Client(f"http://127.0.0.1:{free_port()}", patience=0).add_model(**NET)
    with pytest.raises(ServiceError, match="unknown or revoked"):
        Client(api.url, "wrong").add_model(**NET)
    with pytest.raises(InvalidRequestError, match="is not there"):
        api.client.add_model(tmp_path / "missing")
    with pytest.raises(ServiceError, match="it is checking"):
        api.client.download(api.client.add_model(**NET), "model.onnx", tmp_path)


def test_lists_are_searched_by_name_on_the_server(api):
    client, names = api.client, ["Кошки 50%", "кошки 505", "Cafe\u0301_1", "CAFÉ-1"]
    for name in names:
        model = client.add_model(architecture="mlp", name=name)
        client.add_dataset(source="mnist", name=name)
        client.submit([{"type": "analyze"}], model=model, name=name)
    searches = {"КОШ": names[:2], "кошки 50%": names[:1], "café": names[2:], "é_": names[2:3]}
    for listing in (client.models, client.datasets, client.jobs):
        for part, expected in searches.items():
            assert [record.name for record in listing(name=part)] == expected[::-1]
    assert next(client.datasets(name=client.add_dataset(source="svhn").id)).name is None
    assert [data.options for data in client.datasets(name="SVH")] == [{"source": "svhn"}]
    page = api.http.get("/v1/jobs", params={"name": "кош", "limit": 1}).json()
    assert (page["data"][0]["name"], page["has_more"]) == (names[1], True)
    assert api.http.get("/v1/jobs?name=%00").status_code == 422
