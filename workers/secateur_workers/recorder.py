"""Persisting what a job process reports: its log, series, snapshots and results."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from secateur.spec.events import Log, Point, Progress, Tried
from secateur.spec.jobs import Outcome
from secateur.spec.service import Failure, Lineage
from secateur.store import (
    assets,
    jobs,
    journal,
    leases,
    names,
    previews,
    searches,
    stored_requests,
)
from secateur.store.blob_gc import Blob
from secateur.store.logs import printable
from secateur.store.tables import new_id
from secateur_workers.lease import Lease
from secateur_workers.messages import CheckpointSaved, Product, SnapshotSaved, Succeeded

_FLUSH_SECONDS = 0.5


class Recorder:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._job = lease, lease.job
        self._lines: list[Log] = []
        self._points: list[Point] = []
        self._progress: Progress | None = None
        self._written: int = self._job.snapshot["points"] if self._job.snapshot else 0
        self._flushed = 0.0
        self.ancestor: str | None = None
        """The uncompressed ancestor of the job's input model."""

    def add(self, event: Log | Progress | Point) -> None:
        if self._job.parent:
            return  # nobody reads a child's log: its parent reports its trials
        match event:
            case Log():
                self._lines.append(event)
            case Point():
                self._points.append(event)
            case Progress():
                self._progress = event

    def flush_if_due(self) -> None:
        pending = self._lines or self._points or self._progress
        if pending and time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self._write(lambda db, job: None)

    def _write(self, change: Callable[[Connection, Row[Any]], object]) -> None:
        """Make `change` in one transaction with everything that was reported before it."""

        def both(db: Connection, job: Row[Any]) -> None:
            self._job = job  # it may have been renamed
            for line in self._lines:
                journal.log(db, job.id, printable(line.message), line.level, line.step)
            if self._points:
                journal.write_points(db, job.id, self._written, self._points)
            change(db, job)

        self._lease.write(both, **({"progress": vars(self._progress)} if self._progress else {}))
        self._written += len(self._points)
        self._lines, self._points, self._progress = [], [], None
        self._flushed = time.monotonic()

    def downloaded(self, url: str, path: Path) -> None:
        files = {str(names.of_url(url)): self._lease.put(path)}
        self._write(lambda db, job: assets.replace_files(db, job.id, files, grace=0))

    def tried(self, event: Tried) -> None:
        self._write(lambda db, job: searches.save(db, job.id, event.step, event.log))

    def snapshot(self, saved: SnapshotSaved) -> None:
        blob, points = self._lease.put(saved.path), self._written + len(self._points)
        self._write(lambda db, job: leases.set_snapshot(db, job, blob, saved.iterations, points))

    def checkpoint(self, saved: CheckpointSaved) -> None:
        files = self._put(saved.product)
        lineage = self._lineage(step=saved.step, iteration=saved.iteration)

        def record(db: Connection, job: Row[Any]) -> None:
            # A resumed job repeats the checkpoints after its snapshot, so known ones are skipped.
            # Offered models are always added: a search by measurements may give other ones.
            known = (saved.step, saved.iteration) in assets.checkpoint_ids(db, job.id)
            if saved.offered or not known:
                self._add(db, "model", saved.product, files, lineage=lineage, checkpoint_of=job.id)

        self._write(record)

    def succeed(self, done: Succeeded) -> None:
        product = done.product
        files = self._put(product) if product else {}
        dataset_files = self._put(done.dataset) if done.dataset else {}

        def accept_upload(db: Connection, job: Row[Any]) -> None:
            assert product is not None
            jobs.end(db, job, "succeeded", "Ready")
            previews.add(db, job.id, done.previews)
            if files:
                assets.replace_files(db, job.id, files, self._lease.store.settings.backup_seconds)
            assets.update(db, job.id, status="ready", details=product.details)

        def finish_job(db: Connection, job: Row[Any]) -> None:
            model, dataset = job.request["model"], None
            if product:
                model = self._add(db, "model", product, files, lineage=self._lineage())
            if done.dataset:
                lineage = self._lineage().model_copy(update={"ancestor": None})
                dataset = self._add(db, "dataset", done.dataset, dataset_files, lineage=lineage)
            _name_offers(done.outcome, assets.checkpoint_ids(db, job.id))
            result = {**done.outcome, "model": model, "dataset": dataset}
            progress = vars(Progress(None, "done", 1.0, 0.0))
            jobs.end(db, job, "succeeded", "Succeeded", result=result, progress=progress)
            previews.add(db, job.id, done.previews)

        self._write(accept_upload if self._job.kind == "check" else finish_job)

    def fail(self, failure: Failure) -> None:
        failure = Failure(code=failure.code, detail=printable(failure.detail))
        grace = self._lease.store.settings.backup_seconds
        self._write(lambda db, job: jobs.fail(db, job, failure, grace))

    def requeue(self, setback: leases.Setback, reason: str) -> None:
        self._write(lambda db, job: leases.requeue(db, job, setback, printable(reason)))

    def start_over(self, reason: str) -> None:
        def forget(db: Connection, job: Row[Any]) -> None:
            leases.drop_snapshot(db, job)
            leases.requeue(db, job, "blameless", reason)

        self._write(forget)

    def _put(self, product: Product) -> dict[str, Blob]:
        return {name: self._lease.put(path) for name, path in product.files.items()}

    def _add(
        self,
        db: Connection,
        kind: assets.Kind,
        product: Product,
        files: dict[str, Blob],
        lineage: Lineage,
        **more: Any,
    ) -> str:
        asset_id, job = new_id(kind), self._job
        more |= {"details": product.details, "name": job.request["name"]}
        assets.add(db, job.project, kind, asset_id, files, lineage=lineage.model_dump(), **more)
        return asset_id

    def _lineage(self, step: int | None = None, iteration: int | None = None) -> Lineage:
        request = self._job.request
        taken = stored_requests.load(request).steps[: None if step is None else step + 1]
        compressed = any(spec.compresses for spec in taken)
        return Lineage(
            job=self._job.id,
            model=request["model"],
            dataset=request["dataset"],
            ancestor=(self.ancestor or request["model"]) if compressed else None,
            step=step,
            iteration=iteration,
        )


def _name_offers(outcome: dict[str, Any], ids: dict[tuple[int, int], str]) -> None:
    for index, step in enumerate(Outcome.model_validate(outcome).steps):
        for place, entry in enumerate(outcome["steps"][index].get(step.offers, ())):
            entry["model"] = ids.get((index, place))
