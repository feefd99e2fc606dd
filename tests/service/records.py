"""Jobs and workers as mere records in a store."""

from secateur.spec.service import Gpu, Hardware, JobRequest
from secateur.store import assets, fleet, jobs, leases, tables, waits


def machine(*gpus, **more):
    gpus = [Gpu(uuid=uuid, name="a GPU", memory_bytes=1) for uuid in gpus]
    return Hardware(**{"cpu": "", "cores": 2, "memory_bytes": 1, "gpus": gpus, **more})


def announce(store, worker, hardware, trouble=None):
    with store.write() as db:
        fleet.announce(db, worker, "host", hardware, 30, trouble)


def wait_of(store, job):
    with store.read() as db:
        return waits.of(db, [jobs.get(db, "p", job)])[job].reason


def add_model(store, project="p"):
    with store.write() as db:
        assets.add(db, project, "model", model := tables.new_id("model"), {})
    return model


def submit(store, model=None, step=None, project="p", **fields):
    steps = [step or {"type": "analyze"}]
    request = JobRequest(model=model or add_model(store, project), steps=steps, **fields)
    with store.write() as db:
        return jobs.submit(db, jobs.Admission(project, max_queued=100), request).id


def claim(store, job, seconds=30):
    with store.write() as db:
        return leases.claim(db, job, "worker", "cpu", seconds)


def read(store, job):
    with store.read() as db:
        return jobs.get(db, "p", job)


def put(store):
    (path := store.settings.home / tables.new_id("file")).write_bytes(b"content")
    return store.put("test", path)
