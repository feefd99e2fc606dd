"""A home of schema 0002, as its service left it, with three searches.

One has finished, one is queued, and one was interrupted with a snapshot from before searches had a
log. Two were given `"decompose": false`, an option that is gone. tests/release has a home of 0001.
"""

import json
import tarfile
from pathlib import Path

from secateur.client import Client
from tests.release.test_release import assert_kept
from tests.service.deployment import Deployment


def test_the_home_opens_whole_and_its_unfinished_searches_end(tmp_path):
    with tarfile.open(Path(__file__).with_name("home-0002.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    pinned = json.loads((tmp_path / "pinned.json").read_text())
    with Deployment(tmp_path) as service, Client(service.url, pinned["key"]) as client:
        http = service.start_api("--no-worker").http
        http.headers["Authorization"] = f"Bearer {pinned['key']}"
        opened = {path: http.get(path).json()["data"] for path in pinned["answers"]}
        assert_kept(pinned["answers"], opened)
        queued, interrupted, finished, _ = client.jobs()
        assert [job.ahead for job in (queued, interrupted, finished)] == [1, 0, None]
        service.start_worker()

        for record in (*client.models(), *client.datasets()):
            for name in record.files:
                client.download(record, name, tmp_path / "download")  # which checks its SHA-256
        assert "finished" in client.report(finished, tmp_path).read_text("utf-8")
        assert "### finished" in client.summary(finished)
        assert finished.id in http.get("/ui/verdicts", params={"id": finished.id}).json()

        result = client.wait(interrupted, timeout=600)
        log = [line.message for line in client.events(interrupted)]
        assert result.after.macs <= 0.5 * result.before.macs and result.plan
        assert log.count("step 1 of 2: evaluate") == 1 and any("afresh" in line for line in log)

        result = client.wait(queued, timeout=600)
        assert result.after.macs <= 0.7 * result.before.macs
        assert result.plan and "decompose" not in [step["type"] for step in result.plan]
