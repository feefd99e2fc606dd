"""The service as an operator runs it: real commands, as real processes."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from sqlalchemy import text

from secateur.client import Client
from secateur.store.database import Database
from tests.service.disks import SmallDisk
from tests.service.servers import free_port, until

SECATEUR = str(Path(sys.executable).with_name("secateur"))
_QUERY = """import sqlite3, sys
for (line,) in sqlite3.connect(sys.argv[1] + "/secateur.db").execute(sys.argv[2]): print(line)"""


class Deployment:
    """Embedded, in one home; or, given `servers`, with a home of its own for each process.

    With `disk`, the homes and the temporary folder are on a disk of that many bytes.
    """

    def __init__(self, folder, servers=None, disk=None, **settings):
        self.folder, self.servers, self.port = Path(folder), servers, free_port()
        self.folder.mkdir(exist_ok=True)
        self.url = f"http://127.0.0.1:{self.port}"
        self.mark = secrets.token_hex(8)
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("SECATEUR_", "AWS_"))},
            **(servers.environment() if servers else {}),
            "SECATEUR_TIMING_SECONDS": "0",
            # Training picks its memory layout by timing, and keeps its pick here. Runs that are
            # compared bit for bit must all get the same one.
            "SECATEUR_CACHE_DIR": str(self.folder / "engine-cache"),
            **{f"SECATEUR_{name.upper()}": str(value) for name, value in settings.items()},
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "DEPLOYMENT_UNDER_TEST": self.mark,
        }
        self.disk = disk and SmallDisk(self.folder / "disk", disk)
        self.command_start = [*self.disk.enter, SECATEUR] if disk else [SECATEUR]
        if disk:
            (self.disk.outside / "tmp").mkdir()
            self.environment["TMPDIR"] = str(self.disk.folder / "tmp")
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.client = Client(self.url, patience=120)
        self.api, self.workers, self.started = None, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.wait()
        if self.disk:
            self.disk.close()

    def home(self, name="api"):
        return (self.disk or self).folder / (name if self.servers else "home")

    def spawn(self, name, *arguments):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [*self.command_start, *arguments, "--home", self.home(name)],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.started.append(process)
        return process

    def command(self, *arguments):
        command = [*self.command_start, *arguments, "--home", self.home()]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def start_api(self, *flags):
        self.api = self.spawn("api", "serve", "--port", str(self.port), *flags)
        until(self._answers)
        return self

    def _answers(self):
        assert self.api.poll() is None, (self.folder / "api.log").read_text()[-3000:]
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success

    def start_worker(self):
        self.workers.append(self.spawn(f"worker{len(self.started)}", "worker"))
        return self.workers[-1]

    def keep_workers(self, count):
        """Start or stop some, so that so many are alive."""
        alive = [worker for worker in self.workers if worker.poll() is None]
        for worker in alive[count:]:
            worker.terminate()
            worker.wait(timeout=90)
        for _ in range(count - len(alive)):
            self.start_worker()

    def start(self):
        """The API and one worker, as processes that can be killed apart."""
        self.start_api("--no-worker").start_worker()
        return self

    def stop(self):
        for process in self.started:
            process.send_signal(signal.SIGTERM)
        return [process.wait(timeout=90) for process in self.started]

    def processes(self):
        """Every live process that descends from this deployment, wherever it was reparented."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("DEPLOYMENT_UNDER_TEST") == self.mark:
                    found.append(process)
        return found

    def job_processes(self):
        """By job id. A job process leads its group, and prints into its attempt's folder."""
        found = {}
        for process in self.processes():
            with suppress(OSError):
                output = Path(f"/proc/{process.pid}/fd/2").readlink()
                if output.name == "output.log" and os.getpgid(process.pid) == process.pid:
                    found[output.parent.name.partition(".")[0]] = process
        found.pop("rehearsal", None)
        return found

    def fork_server(self):
        """The first worker's. What it forks has the same command line."""
        alike = [p for p in self.processes() if "forkserver" in " ".join(p.cmdline())]
        return min(alike, key=lambda process: process.create_time())

    def worker_of(self, job_process):
        """None for a job that has outlived its fork server."""
        ancestors = {parent.pid for parent in job_process.parents()}
        return next((worker for worker in self.workers if worker.pid in ancestors), None)

    def blobs(self):
        """The keys of what is really in the file store."""
        if not self.servers:
            return {path.name for path in (self.home() / "blobs").iterdir()}
        store = self.servers.s3.client(self.environment["SECATEUR_STORAGE_URL"])
        return {entry["path"] for entry in store.list().collect()}

    @cached_property
    def database(self):
        url = self.environment.get("SECATEUR_DATABASE_URL")
        return Database(url or f"sqlite:///{self.home()}/secateur.db")

    def setbacks(self):
        """How often each job has been blamed for an attempt's end, for those that have been."""
        query = "SELECT id || ' ' || (crashes + lapses) FROM jobs WHERE crashes + lapses > 0"
        return {job: int(count) for job, count in map(str.split, self.lines(query))}

    def lines(self, query):
        """Its one column, also from a database on a disk that only the service's processes see."""
        if self.disk and not self.servers:
            command = [*self.disk.enter, sys.executable, "-c", _QUERY, self.home(), query]
            return subprocess.check_output(command, text=True).splitlines()
        return self.rows(query, None)

    def rows(self, statement, id):
        """The first column of one statement, for what the API neither shows nor allows."""
        with self.database.read() as db:
            result = db.execute(text(statement), {"id": id})
            return result.scalars().all() if result.returns_rows else None

    def log(self, pattern="*"):
        paths = sorted(self.folder.glob(f"{pattern}.log"))
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
