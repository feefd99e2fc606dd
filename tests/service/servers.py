"""Real Redis, PostgreSQL and S3 servers, each on loopback ports and in a folder of its own."""

import glob
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psycopg
import redis
from obstore.exceptions import BaseError
from obstore.store import S3Store

_PLACES = [os.environ["PATH"], "/opt/secateur-ci/bin", *glob.glob("/usr/lib/postgresql/*/bin")]  # noqa: PTH207
_taken = set()


class MissingProgramError(Exception):
    pass


def program(name):
    if path := shutil.which(name, path=os.pathsep.join(_PLACES)):
        return path
    raise MissingProgramError(f"{name} is not installed; .ci/servers installs it")


def free_port():
    """Below the ephemeral range, so that no client takes it while its server is restarting."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _taken:
                _taken.add(port)
                return port


def until(condition, seconds=120, pause=0.1):
    """Wait for a true value of `condition`, and give it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(pause)
    return value


class Server:
    stop_signal = last_signal = signal.SIGKILL
    user = None

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="secateur-server-"))
        self.port = free_port()
        self.process = None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user
            )
        until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        with suppress(redis.RedisError, psycopg.OperationalError, httpx.HTTPError, BaseError):
            return self.probe()

    def stop(self, number=None):
        if self.process:
            self.process.send_signal(number or self.stop_signal)
            self.process.wait()

    def close(self):
        self.stop(self.last_signal)
        shutil.rmtree(self.folder, ignore_errors=True)


class Redis(Server):
    """Keeps nothing, so that a restart empties it."""

    def command(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--databases", "99"]
        return [program("redis-server"), *flags]

    def probe(self):
        return self.call("PING")

    def call(self, *command):
        with redis.Redis("127.0.0.1", self.port, retry=None, socket_timeout=5) as client:
            return client.execute_command(*command)

    def url(self, number=0):
        return f"redis://127.0.0.1:{self.port}/{number}"


class Postgres(Server):
    # "Immediate": no checkpoint is written, so that the next start is a recovery from a crash.
    stop_signal = last_signal = signal.SIGQUIT
    user = "nobody" if os.geteuid() == 0 else None

    def command(self):
        data = self.folder / "data"
        if not data.exists():
            if self.user:
                shutil.chown(self.folder, self.user)
            initdb = [program("initdb"), "-D", data, "-U", "secateur", "-A", "trust", "-E", "UTF8"]
            subprocess.run(
                [*initdb, "--no-sync"],
                check=True,
                capture_output=True,
                cwd=self.folder,
                user=self.user,
            )
        return [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def probe(self):
        return self.call("SELECT 1")

    def call(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            return connection.execute(statement).statusmessage

    def url(self, name):
        return f"postgresql://secateur@127.0.0.1:{self.port}/{name}"

    def create(self, name):
        self.call(f"CREATE DATABASE {name}")
        return self.url(name)


class S3(Server):
    """SeaweedFS, with one bucket."""

    def __init__(self):
        super().__init__()
        self.ports = {
            f"{part}.{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("port", "port.grpc")
        } | {"s3.port": self.port}
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_REGION": "us-east-1",
        }
        credentials = [{"accessKey": "test", "secretKey": "test-secret"}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        flags = self.ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        return [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]

    def probe(self):
        # Writing through the filer makes the bucket.
        filer = f"http://127.0.0.1:{self.ports['filer.port']}"
        httpx.put(f"{filer}/buckets/secateur/probe", trust_env=False).raise_for_status()
        return self.client("").put("probe", b"ready")

    def client(self, url):
        config = {name.lower(): value for name, value in self.environment.items()}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store.from_url(url or self.url(""), config=config, **options)

    def url(self, prefix):
        return f"s3://secateur/{prefix}"


class Servers:
    """All three, for any number of deployments."""

    def __init__(self):
        self.redis, self.postgres, self.s3 = self.all = Redis(), Postgres(), S3()
        self.deployments = 0

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Server.start, self.all))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in self.all:
            server.close()

    def environment(self):
        """The settings of a new, empty deployment."""
        self.deployments += 1
        name = f"deployment{self.deployments}"
        return {
            "SECATEUR_DATABASE_URL": self.postgres.create(name),
            "SECATEUR_BROKER_URL": self.redis.url(self.deployments),
            "SECATEUR_STORAGE_URL": self.s3.url(name),
            **self.s3.environment,
        }
