"""Odd homes, a full one, old SQLite, and TLS to Redis."""

import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from secateur.store import assets, keys
from secateur.store.backends import Store
from secateur.store.broker import Broker
from secateur.store.errors import SettingsError, StorageFullError, UnavailableError
from secateur.store.paging import PageWindow
from secateur.store.settings import ServiceSettings
from secateur.store.tables import new_id
from tests.service.disks import SmallDisk, needs_namespaces
from tests.service.servers import Redis, free_port


@pytest.mark.parametrize("name", ["what?", "my%20home", "a#b;c d+é@:"])
def test_nothing_is_kept_outside_the_home(tmp_path, name):
    store = Store(ServiceSettings(home=tmp_path / name))
    store.wake("cpu")
    assert store.broker.depth("cpu") == 1
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert {"secateur.db", "broker.db"} <= {path.name for path in (tmp_path / name).iterdir()}


@pytest.mark.parametrize(("name", "stray"), [("a?b", "a"), ("a%20b", "a b/secateur.db")])
def test_a_home_whose_database_lies_outside_it_opens(tmp_path, name, stray):
    home = tmp_path / name
    with Store(
        ServiceSettings(home=home, database_url=f"sqlite:///{home}/secateur.db")
    ).write() as db:
        _, secret = keys.create(db, "old")
    assert not (home / "secateur.db").exists()
    with Store(ServiceSettings(home=home)).read() as db:
        assert keys.find(db, secret).project == "old"
    assert (home / "secateur.db").exists() and not (tmp_path / stray).stat().st_mode & 0o077


def test_a_new_home_does_not_take_its_neighbours_database(tmp_path):
    with Store(ServiceSettings(home=tmp_path / "a b")).write() as db:
        keys.create(db, "neighbour")
    with Store(ServiceSettings(home=tmp_path / "a%20b")).read() as db:
        assert not keys.required(db)


def test_an_old_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(SettingsError, match=r"needs 3\.35"):
        Store(ServiceSettings(home=tmp_path))
    with pytest.raises(SettingsError, match=r"needs 3\.35"):
        Broker(f"sqlite:///{tmp_path}/broker.db")


class TlsRedis(Redis):
    """With a certificate for `localhost` that it signed itself."""

    def command(self):
        self.tls_port, self.certificate = free_port(), self.folder / "cert"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
        make += " -out cert -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        subprocess.run(make.split(), cwd=self.folder, check=True, capture_output=True)
        flags = f"--tls-port {self.tls_port} --tls-cert-file cert --tls-key-file key"
        return [*super().command(), *flags.split(), "--tls-auth-clients", "no"]


def test_tls_to_redis_is_verified_unless_the_url_says_not(request):
    request.addfinalizer((server := TlsRedis()).close)
    trusted = f"ssl_ca_certs={server.start().certificate}"

    def connects(host, query):
        try:
            Broker(f"rediss://{host}:{server.tls_port}/0?{query}".rstrip("?")).check()
        except UnavailableError as error:
            assert "CERTIFICATE_VERIFY_FAILED" in str(error.__cause__)
            return False
        return True

    assert connects("localhost", trusted) and connects("127.0.0.1", "ssl_cert_reqs=none")
    assert not connects("localhost", "") and not connects("127.0.0.1", trusted)
    with pytest.raises(SettingsError, match="ssl_cert_reqs=required"):
        connects("localhost", "ssl_cert_reqs=no")


def exhaust_and_delete(home):
    """Runs where the small disk is."""
    store = Store(ServiceSettings(home=home))
    store.database.reserve.refill()

    def add(details):
        with suppress(OSError), (store.settings.home / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with suppress(StorageFullError), store.write() as db:
            assets.add(db, "p", "model", new_id("model"), {}, details=details)

    def stored():
        with store.read() as db:
            return [row.id for row in assets.page(db, "p", "model", PageWindow(1000))[0]]

    for _ in range(100):  # until ordinary writes have used all that they may
        add({"padding": "x" * 20_000})
    assert 0 < len(stored()) < 100
    for model in stored():
        store.free(partial(assets.delete, project="p", kind="model", asset_id=model))
    assert stored() == []


@needs_namespaces
def test_records_can_be_deleted_when_none_can_be_added(tmp_path):
    with closing(SmallDisk(tmp_path / "disk", 32 * 2**20)) as disk:
        script = f"import {__name__} as here; here.exhaust_and_delete({str(disk.folder)!r})"
        command = [*disk.enter, f"--wd={Path(__file__).parents[2]}", sys.executable, "-c", script]
        subprocess.run(command, check=True)
