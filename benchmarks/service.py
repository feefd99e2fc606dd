"""The API's speed and memory, on both set-ups.

    python -m benchmarks.service [polls] [scale] [memory] [streams] [flood] [claims] [fleet]
                                 [rush] [--setup embedded|distributed]

polls   Status polls against a bare FastAPI route, served by the same uvicorn.
scale   Polls and list pages with 100,000 stored jobs against 1,000.
memory  The API's peak resident size through a 2 GB upload and download.
streams The API's processor time with 20 and with 200 idle event streams, and their delay.
flood   A project's only job, behind another's 1,000.
claims  Claiming a job with 100,000 queued in 100 projects, against 1,000.
fleet   The transactions of 200 workers that serve 50 projects, one after another.
rush    Workers that claim at the same moment, and so contend for the same job.

Whatever is compared takes turns, and the figure is the median ratio over the rounds.
"""

import argparse
import asyncio
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import httpx
import psutil
from fastapi import FastAPI

from secateur.spec.service import Hardware, JobRequest
from secateur.store import assets, jobs, leases, projects, tables, waits
from secateur.store import fleet as workers
from secateur.store.backends import Store
from secateur.store.errors import UnavailableError
from secateur.store.settings import ServiceSettings
from secateur_workers.slots import Slots
from tests.service.deployment import Deployment
from tests.service.servers import Servers, free_port, until
from tests.service.workload import NET, training

ROUNDS = 9
RUSHING = 10
GIGABYTE = 10**9
HARDWARE = Hardware(cpu="any", cores=2, memory_bytes=1)

bare = FastAPI()


@bare.get("/bare")
async def answer():
    return {"status": "ok"}


async def _load(port, paths, key, connections):
    """Raw sockets, because an HTTP library would cost more than the server that it measures."""

    async def connection(share):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for path in share:
            head = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n\r\n"
            writer.write(head.encode())
            reply = await reader.readuntil(b"\r\n\r\n")
            assert reply.startswith(b"HTTP/1.1 200"), reply
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))
        writer.close()

    await asyncio.gather(*(connection(paths[n::connections]) for n in range(connections)))


def timed(server, port, paths, key, connections=1):
    """Seconds for each request: by the wall clock, and of the server's processor time."""

    def clocks():
        return time.perf_counter(), sum(psutil.Process(server.pid).cpu_times()[:2])

    before = clocks()
    asyncio.run(_load(port, paths, key, connections))
    return [(end - start) / len(paths) for start, end in zip(before, clocks(), strict=True)]


def compare(label, first, second, cpu="server CPU"):
    first(), second()  # warm-up
    rounds = [(first(), second()) for _ in range(ROUNDS)]
    for index, clock in enumerate(("wall", cpu)):
        ones, twos = ([turn[side][index] for turn in rounds] for side in (0, 1))
        ratio = median(two / one for one, two in zip(ones, twos, strict=True))
        times = f"{median(ones) * 1e3:.3f} ms, then {median(twos) * 1e3:.3f} ms"
        print(f"  {label}, {clock}: {times}; {ratio:.2f} times as long", flush=True)


class Stocked:
    """An API with a key, and `count` jobs: one in a hundred running, the others succeeded."""

    def __init__(self, deployment, count):
        self.deployment = deployment.start_api("--no-worker")
        client = deployment.client
        client.submit(
            [training(1)], model=client.add_model(**NET), dataset=client.add_dataset(source="mnist")
        )
        self.key = deployment.command("keys", "create").stdout.strip()
        self.ids = [tables.new_id("job") for _ in range(count)]
        database = deployment.database
        with database.write() as db:
            job = dict(db.execute(tables.jobs.select().filter_by(kind="job")).mappings().one())
            db.execute(tables.jobs.delete())
        job |= {"idempotency_key": None, "attempt": 1, "started_at": time.time()}
        progress = {"step": 0, "phase": "training", "fraction": 0.5, "eta_seconds": 60.0}
        measures = {"macs": 40_551_040, "params": 269_722, "top1": 0.9173, "loss": 0.3746}
        result = {"before": measures, "after": measures, "steps": [measures], "notes": []}
        running = {**job, "status": "running", "progress": progress, "lease_until": 1e12}
        done = {**job, "status": "succeeded", "progress": progress, "result": result}
        for start in range(0, count, 1000):
            part = enumerate(self.ids[start : start + 1000])
            with database.write() as db:
                rows = [{**(done if n % 100 else running), "id": id} for n, id in part]
                db.execute(tables.jobs.insert(), rows)
        if not database.is_sqlite:
            with database.read() as db:
                db.exec_driver_sql("ANALYZE")  # as autovacuum would have, over time
        database.engine.dispose()

    def timer(self, pattern, count, connections=1):
        """Each request is for a job drawn at random from all of them."""

        def run():
            paths = [pattern.format(job) for job in random.choices(self.ids, k=count)]
            return timed(self.deployment.api, self.deployment.port, paths, self.key, connections)

        return run


@contextmanager
def bare_server():
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "benchmarks.service:bare", "--port", str(port)]
    flags = ["--no-access-log", "--no-server-header", "--log-level", "warning"]
    with subprocess.Popen(command + flags) as server:

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/bare", trust_env=False).is_success

        try:
            until(answers)
            yield server, port
        finally:
            server.terminate()


def polls(deploy):
    stocked = Stocked(deploy(), 1000)
    with bare_server() as (server, port):
        for connections, count in ((16, 1600), (1, 400)):
            compare(
                f"a bare route, then a poll, on {connections} connections",
                partial(timed, server, port, ["/bare"] * 2 * count, stocked.key, connections),
                stocked.timer("/v1/jobs/{}", count, connections),
            )


def scale(deploy):
    few, many = Stocked(deploy(), 1000), Stocked(deploy(), 100_000)
    for label, pattern, count in (
        ("poll", "/v1/jobs/{}", 400),
        ("first page", "/v1/jobs", 60),
        ("any page", "/v1/jobs?after={}", 60),
        ("page of running jobs", "/v1/jobs?status=running&limit=10", 100),
    ):
        compare(f"{label}, 1,000 then 100,000", *(s.timer(pattern, count) for s in (few, many)))


def memory(deploy):
    deployment = deploy().start_api("--no-worker")
    client, path = deployment.client, deployment.folder / "large.bin"
    block = random.randbytes(GIGABYTE // 100)
    with path.open("wb") as file:
        file.writelines([block] * 200)
    dataset = client.add_dataset(path)
    size = client.download(dataset, path.name, path).stat().st_size  # checks its SHA-256
    client.delete(dataset)
    status = Path(f"/proc/{deployment.api.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024
    print(f"  peak memory through {size / GIGABYTE:.1f} GB up and down: {peak / 1e6:.0f} MB")


def streams(deploy):
    deployment = deploy().start_api("--no-worker")
    client, api = deployment.client, psutil.Process(deployment.api.pid)
    model = client.add_model(**NET)
    jobs = [client.submit([{"type": "analyze"}], model=model).id for _ in range(200)]

    @contextmanager
    def following(count):
        with ExitStack() as stack:
            address = ("127.0.0.1", deployment.port)
            lines = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
            for line, job in zip(lines, jobs, strict=False):
                line.sendall(
                    f"GET /v1/jobs/{job}/events/stream HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
                )
                _read_until(line, b"Queued")
            time.sleep(1)
            yield lines

    def cores(count):
        with following(count):
            api.cpu_percent()
            time.sleep(16)  # long enough for a keep-alive
            return api.cpu_percent() / 100

    for count in (0, 20, 200):
        print(f"  {count} idle streams: {cores(count):.3f} of a core", flush=True)
    with following(200) as lines:
        delays = []
        for line, job in zip(lines[:20], jobs, strict=False):
            start = time.perf_counter()
            client.cancel(job)
            _read_until(line, b"event: end")
            delays.append(time.perf_counter() - start)
    print(f"  from a request to its event, among 200 streams: at most {max(delays):.2f} s")


def _read_until(line, words):
    received = b""
    while words not in received:
        received += (chunk := line.recv(4096))
        assert chunk, received


def queue_up(deployment, count, project_count):
    """A store with `count` queued jobs, and no process of the service."""
    url = deployment.environment.get("SECATEUR_DATABASE_URL")
    store = Store(ServiceSettings(home=deployment.home(), database_url=url))
    job = {"kind": "job", "request": {}, "queue": "auto", "gpus": 1, "status": "queued"}
    with store.write() as db:
        for number in range(project_count):
            projects.ensure(db, f"project{number}")
    for start in range(0, count, 1000):
        owners = (f"project{n * project_count // count}" for n in range(start, start + 1000))
        rows = [{**job, "id": tables.new_id("job"), "project": p, "created_at": 0} for p in owners]
        with store.write() as db:
            db.execute(tables.jobs.insert(), rows)
    if url:
        with store.read() as db:
            db.exec_driver_sql("ANALYZE")  # as autovacuum would have, over time
    return store


def spent(action, times):
    """Seconds for each call: by the wall clock, and of this process's processor time."""
    before = time.perf_counter(), time.process_time()
    for _ in range(times):
        action()
    after = time.perf_counter(), time.process_time()
    return [(end - start) / times for start, end in zip(before, after, strict=True)]


def claims(deploy):
    stores = [queue_up(deploy(), count, 100) for count in (1000, 100_000)]
    slots = [Slots(store, "worker", 1000, HARDWARE) for store in stores]
    label = "a claim, with 1,000 then 100,000 queued"
    compare(label, *(partial(spent, each.claim, 10) for each in slots), cpu="worker CPU")


def fleet(deploy):
    deployment = deploy()
    store = queue_up(deployment, 10_000, 50)
    names = [f"worker{number}" for number in range(200)]
    idle, busy, running = [Slots(store, name, 1, HARDWARE) for name in names], [], []

    def heartbeat(name=None):
        with store.write() as db:
            workers.announce(db, name or random.choice(names), "host", HARDWARE, 3600)

    def claim():
        busy.append(slots := idle.pop())
        running.append(slots.claim().job)

    def renew():
        with store.write() as db:
            leases.renew(db, random.choice(running), 30, 2)

    def end():
        with store.write() as db:
            jobs.end(db, running.pop(), "succeeded", "Succeeded")

    def database_seconds():
        server = psutil.Process(deployment.servers.postgres.process.pid)
        return sum(sum(each.cpu_times()[:4]) for each in (server, *server.children()))

    list(map(heartbeat, names))
    for label, action in (
        ("a claim", claim),
        ("a renewal", renew),
        ("a heartbeat", heartbeat),
        ("a wake-up of a busy worker", lambda: random.choice(busy).claim()),
        ("an end", end),
    ):
        before = deployment.servers and database_seconds()
        wall, cpu = spent(action, len(names))
        line = f"  {label}: {wall * 1e3:.1f} ms; processor time {cpu * 1e3:.1f} ms in the worker"
        if deployment.servers:
            line += f", {(database_seconds() - before) / len(names) * 1e3:.1f} in PostgreSQL"
        print(line, flush=True)
        if action is claim:
            shares = Counter(job.project for job in running).values()
            print(f"  slots of each of {len(shares)} projects: {min(shares)} to {max(shares)}")


def rush(deploy):
    store = queue_up(deploy(), 1000, 50)

    def claim(number):
        slots = Slots(store, f"worker{number}", 1, HARDWARE)
        while True:
            with suppress(UnavailableError):  # a worker is then woken again
                return slots.claim().job

    counting = patch.object(leases, "claim", wraps=leases.claim)
    with counting as tries, ThreadPoolExecutor(RUSHING) as pool:
        taken = list(pool.map(claim, range(50)))
    print(
        f"  50 claims, {RUSHING} at a time: {len({job.id for job in taken})} different jobs of "
        f"{len({job.project for job in taken})} projects, in {tries.call_count} tries"
    )


def flood(deploy):
    store = queue_up(deploy(), 1000, 1)
    slots = Slots(store, "worker", 2, HARDWARE)
    slots.claim()
    with store.write() as db:
        assets.add(db, "other", "model", model := tables.new_id("model"), {})
        request = JobRequest(model=model, steps=[{"type": "analyze"}])
        only = jobs.submit(db, jobs.Admission("other", max_queued=1), request)
        ahead = waits.of(db, [only])[only.id].ahead
    print(f"  {ahead} ahead of it; it takes the next free slot: {slots.claim().job.id == only.id}")


def main():
    parts = {
        part.__name__: part for part in (polls, scale, memory, streams, flood, claims, fleet, rush)
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--setup", choices=["embedded", "distributed"])
    arguments = parser.parse_args()
    for setup in [arguments.setup] if arguments.setup else ["embedded", "distributed"]:
        print(setup, flush=True)
        with ExitStack() as outer:
            servers = outer.enter_context(Servers()) if setup == "distributed" else None
            for name in arguments.parts:
                with ExitStack() as stack:

                    def deploy(stack=stack, servers=servers):
                        folder = stack.enter_context(tempfile.TemporaryDirectory())
                        return stack.enter_context(Deployment(folder, servers))

                    parts[name](deploy)


if __name__ == "__main__":
    main()
