"""One real job on a worker of its own, with this machine's settings but none of its records."""

import tempfile
from pathlib import Path

from secateur.spec.service import DatasetUpload, Hardware, JobRequest, ModelUpload
from secateur.store import jobs, journal
from secateur.store.backends import Store
from secateur.store.keys import DEFAULT_PROJECT
from secateur.store.paging import PageWindow
from secateur.store.settings import ServiceSettings
from secateur_workers.worker import open_worker

_MODEL = ModelUpload(architecture="convnet:width=16,depth=2", input_size=(1, 28, 28))
_STEPS = [{"type": "prune", "budget": {"macs": 0.5}, "images": 64}]


def run(settings: ServiceSettings, hardware: Hardware, dataset: Path) -> str | None:
    """Prune a small net on `dataset`, of 28x28 images in ten classes. Says why that failed."""
    with tempfile.TemporaryDirectory(prefix="secateur-doctor-") as home:
        apart = dict.fromkeys(("database_url", "broker_url", "storage_url"))
        store = Store(settings.model_copy(update={"home": Path(home), **apart}))
        admission = jobs.Admission(DEFAULT_PROJECT, max_queued=3)
        files = {dataset.name: store.put("upload", dataset)}
        with store.write() as db:
            model = jobs.submit_check(db, admission, "model", {}, _MODEL)
            data = jobs.submit_check(db, admission, "dataset", files, DatasetUpload())
            request = JobRequest.parse({"steps": _STEPS, "model": model.id, "dataset": data.id})
            job = jobs.submit(db, admission, request)
        with open_worker(store, hardware) as worker:
            worker.work()
        with store.read() as db:
            if jobs.get(db, DEFAULT_PROJECT, job.id).status == "succeeded":
                return None
            lines, _ = journal.read_log(db, job.id, PageWindow(1000))
        return worker.trouble or lines[-1].message
