"""A backup by the commands in docs/deployment.md, taken while the service is at work."""

import hashlib
import re
import subprocess
from pathlib import Path

import pytest

from tests.service.deployment import Deployment

pytestmark = pytest.mark.slow

DOCS = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()


def documented(program, deployment, folder):
    (line,) = re.findall(rf"^{program} .*", DOCS.partition("## Backup")[2], re.MULTILINE)
    environment = deployment.environment | {"SECATEUR_HOME": str(deployment.home())}
    subprocess.run(line, shell=True, check=True, cwd=folder, env=environment)


def copy_bucket(old, new):
    source, copy = (d.servers.s3.client(d.environment["SECATEUR_STORAGE_URL"]) for d in (old, new))
    for key in old.blobs():
        copy.put(key, source.get(key).bytes())


def test_a_backup_restores_every_record_that_it_holds(service, work, tmp_path):
    client, file = work.client, work.download(work.trained, "model.safetensors")
    (backup := tmp_path / "backup").mkdir()
    (launcher := service.fork_server()).suspend()  # so that the check cannot end too soon
    try:
        upload = client.add_model(file)
        job = work.submit([{"type": "evaluate"}], model=upload.id)
        documented("pg_dump" if service.servers else "sqlite3", service, tmp_path)
    finally:
        launcher.resume()
    expected = client.wait(job).after.loss
    client.delete(client.add_dataset(work.data_file))  # which collects all garbage that is due

    with Deployment(tmp_path / "restored", service.servers) as restored:
        if service.servers:
            copy_bucket(service, restored)
            documented("pg_restore", restored, tmp_path)
        else:
            documented("cp", service, tmp_path)
            backup.rename(restored.home())
        # Or the test would wait for the lease of a worker that is not there.
        restored.rows("UPDATE jobs SET lease_until = 0 WHERE id = :id", upload.id)
        restored.start_api()
        assert restored.client.wait(job, timeout=300).after.loss == expected
        for kind in ("models", "datasets"):
            for record in getattr(restored.client, kind)():
                for name, info in record.files.items():
                    content = restored.http.get(f"/v1/{kind}/{record.id}/files/{name}").content
                    assert hashlib.sha256(content).hexdigest() == info.sha256
