"""The API's operations on jobs: submitting, reading, ending and deleting."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, Text, bindparam, cast, func, select

from secateur.spec.errors import InvalidRequestError
from secateur.spec.service import UNFINISHED, Failure, JobRequest, JobStatus, Named
from secateur.store import (
    assets,
    blob_gc,
    children,
    demands,
    fleet,
    journal,
    lineage,
    names,
    outbox,
    projects,
    stored_requests,
)
from secateur.store.blob_gc import Blob
from secateur.store.database import now
from secateur.store.errors import InUseError, KeyReusedError, NotFoundError, QueueFullError
from secateur.store.paging import PageWindow, Rows
from secateur.store.tables import is_id, jobs, needs, new_id

QUEUES = ("check", "download", "cpu", "auto", "cuda")

_GET = jobs.select().filter_by(id=bindparam("id"), project=bindparam("project"), kind="job")
_GET_MANY = jobs.select().where(jobs.c.id.in_(bindparam("ids")), jobs.c.kind == "job")


@dataclass(frozen=True)
class Admission:
    """Admission control for one request: the project's limits, and the idempotency key."""

    project: str
    max_queued: int
    idempotency_key: str | None = None

    def admit(self, db: Connection, content: Any, size: int = 0, **job: Any) -> str:
        """Queue `job` and give its id, or the id that this same request was given before."""
        if db.dialect.name == "postgresql":
            # One admission at a time for each project, as SQLite's write lock has it.
            db.execute(select(func.pg_advisory_xact_lock(func.hashtext(self.project))))
        fingerprint = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        if earlier := self._earlier(db, fingerprint, content):
            return earlier
        projects.ensure(db, self.project)
        self.check_room(db, size)
        db.execute(
            jobs.insert().values(
                project=self.project,
                idempotency_key=self.idempotency_key,
                fingerprint=fingerprint,
                status="queued",
                created_at=now(),
                **job,
            )
        )
        return job["id"]

    def check_room(self, db: Connection, size: int = 0) -> None:
        """For one more job, and a file of `size` bytes."""
        projects.check_storage(db, self.project, size)
        queued = select(func.count()).select_from(jobs)
        queued = queued.filter_by(project=self.project, status="queued")
        count = db.execute(queued.where(jobs.c.kind != "child")).scalar_one()
        if count >= self.max_queued:
            raise QueueFullError(
                f"this project already has {count} jobs and uploads queued, which is the limit; "
                "wait for some to start, or cancel some"
            )

    def _earlier(self, db: Connection, fingerprint: str, content: Any) -> str | None:
        if self.idempotency_key is None:
            return None
        query = jobs.select().filter_by(project=self.project, idempotency_key=self.idempotency_key)
        row = db.execute(query).first()
        # A request that an earlier release stored lacks the fields that were added since.
        is_job = row is not None and row.kind == "job"
        same = row and is_job and stored_requests.dump(stored_requests.load(row.request)) == content
        if row and row.fingerprint != fingerprint and not same:
            raise KeyReusedError(
                f"Idempotency-Key: this key made {row.id}, from a different request; use a new key"
            )
        return row.id if row else None


def submit(db: Connection, admission: Admission, request: JobRequest) -> Row[Any]:
    request.check_inputs(
        has_model=request.model is not None, has_dataset=request.dataset is not None
    )
    stored = stored_requests.dump(request)
    fresh, name = new_id("job"), names.of_job(stored)
    columns = demands.of(request, map(fleet.hardware_of, fleet.alive(db)))
    columns |= {"folded_name": name, "nice": -request.priority}
    job_id = admission.admit(db, stored, id=fresh, kind="job", request=stored, **columns)
    if job_id == fresh:
        _hold_inputs(db, admission.project, job_id, request)
        fleet.check_able(db, get(db, admission.project, job_id))
        journal.log(db, job_id, "Queued")
    return get(db, admission.project, job_id)


def submit_check(
    db: Connection, admission: Admission, kind: assets.Kind, files: dict[str, Blob], given: Named
) -> Row[Any]:
    """Record an upload, queue its check, and give the upload's record."""
    options = given.model_dump(mode="json", exclude_unset=True, exclude={"name"})
    content = [kind, options, given.name, [blob["sha256"] for blob in files.values()]]
    fresh = new_id(kind)
    queue = "download" if _downloads(options) else "check"
    check: dict[str, Any] = {"id": fresh, "kind": "check", "request": {}, "queue": queue, "gpus": 0}
    asset_id = admission.admit(db, content, sum(blob["size"] for blob in files.values()), **check)
    if asset_id == fresh:
        name = given.name or next(iter(files), None) or names.of_url(options.get("url"))
        values = {"status": "checking", "name": name, "options": options}
        assets.add(db, admission.project, kind, asset_id, files, **values)
    return assets.get(db, admission.project, kind, asset_id)


def _downloads(options: dict[str, Any]) -> bool:
    """Whether the check waits for another's server. An `hf:` model's configuration is on one."""
    on_the_hub = (options.get("architecture") or "").startswith("hf:")
    return bool(on_the_hub or any(map(options.get, ("pretrained", "source", "url"))))


def _hold_inputs(db: Connection, project: str, job_id: str, request: JobRequest) -> None:
    cited: list[tuple[str, assets.Kind, str | None]] = [
        ("model", "model", request.model),
        ("dataset", "dataset", request.dataset),
    ]
    cited += [("teacher", "model", teacher) for teacher in sorted(request.teachers)]
    held = set()
    for field, kind, asset_id in cited:
        if asset_id is None:
            continue
        try:
            row = assets.get(db, project, kind, asset_id, lock="share")
        except NotFoundError as error:
            raise NotFoundError(f"{field}: {error}") from None
        if row.status == "invalid":
            raise InvalidRequestError(f"{field}: {asset_id} is invalid: {row.error['detail']}")
        held.add(asset_id)
        if field == "model" and row.lineage and row.lineage["ancestor"] and _may_teach(request):
            with suppress(NotFoundError):  # deleted since: the job does without
                held.add(assets.get(db, project, kind, row.lineage["ancestor"], lock="share").id)
    for earlier in sorted(request.continued):
        made = _finished_search(db, project, earlier).result["model"]
        with suppress(NotFoundError):  # deleted since: the search builds it again
            held.add(assets.get(db, project, "model", made, lock="share").id)
    if held:
        db.execute(needs.insert(), [{"job_id": job_id, "asset_id": asset} for asset in held])


def _finished_search(db: Connection, project: str, job_id: str) -> Row[Any]:
    """Lock the job that `continue_from` names, so that it is not deleted meanwhile."""
    try:
        job = get(db, project, job_id, lock=True)
    except NotFoundError as error:
        raise NotFoundError(f"continue_from: {error}") from None
    if not job.result or all(step["type"] != "compress" for step in job.request["steps"]):
        raise InvalidRequestError(
            f"continue_from: {job_id} is no finished search; name a job with a compress step "
            "that has succeeded"
        )
    return job


def _may_teach(request: JobRequest) -> bool:
    """Whether a step takes a teacher but names none, so that the model's ancestor may serve."""
    return any(getattr(step, "teacher", "") is None for step in request.steps)


def get(db: Connection, project: str, job_id: str, *, lock: bool = False) -> Row[Any]:
    query = _GET.with_for_update() if lock else _GET
    row = is_id(job_id) and db.execute(query, {"id": job_id, "project": project}).first()
    if not row:
        raise not_found(job_id)
    return row


def not_found(job_id: str) -> NotFoundError:
    return NotFoundError(f"there is no job {job_id[:80]!r}; GET /v1/jobs lists them")


def of_any_project(db: Connection, ids: Iterable[str]) -> Sequence[Row[Any]]:
    """Fetch jobs by id across projects. The caller must check each job's project."""
    return db.execute(_GET_MANY, {"ids": list(filter(is_id, set(ids)))}).all()


def page(
    db: Connection,
    project: str,
    window: PageWindow,
    status: JobStatus | None,
    name: str | None = None,
) -> Rows:
    query = names.containing(jobs.select().filter_by(project=project, kind="job"), name)
    return window.fetch(db, query.filter_by(status=status) if status else query, newest_first=True)


def rename(db: Connection, project: str, job_id: str, name: str | None) -> Row[Any]:
    request = {**get(db, project, job_id, lock=True).request, "name": name}
    renamed = jobs.update().values(request=request, folded_name=names.of_job(request))
    db.execute(renamed.filter_by(id=job_id))
    return get(db, project, job_id)


def cancel(db: Connection, project: str, job_id: str) -> Row[Any]:
    """Cancel a job at once. Its worker finds out when its next write is fenced off."""
    job = get(db, project, job_id, lock=True)
    if job.status in UNFINISHED:
        end(db, job, "cancelled", "Cancelled")
    return get(db, project, job_id)


def delete(db: Connection, project: str, job_id: str) -> None:
    """Delete a job with its log and series. The models that it made stay."""
    if (job := get(db, project, job_id, lock=True)).status in UNFINISHED:
        raise InUseError(f"{job_id} has not finished; cancel it first")
    if user := _continuing(db, job):
        raise InUseError(f"{user} still needs this job; wait for that one, or cancel it")
    lineage.hand_down(db, job)
    db.execute(jobs.delete().filter_by(id=job_id))


def _continuing(db: Connection, job: Row[Any]) -> str | None:
    """An unfinished job that goes on with this one's search."""
    unfinished = jobs.select().filter_by(project=job.project).where(jobs.c.status.in_(UNFINISHED))
    citing = db.execute(unfinished.where(cast(jobs.c.request, Text).contains(job.id))).all()
    return next((r.id for r in citing if job.id in stored_requests.load(r.request).continued), None)


def end(db: Connection, job: Row[Any], status: JobStatus, message: str, **values: Any) -> None:
    """Set a job's final status, and release all that it holds. Its row must be locked."""
    values |= {"status": status, "finished_at": now(), "snapshot": None, "lease_until": None}
    if job.progress and "progress" not in values:
        values["progress"] = {**job.progress, "eta_seconds": None}
    ended = db.execute(jobs.update().filter_by(id=job.id).values(values).returning(jobs)).one()
    if job.request.get("webhook"):
        outbox.announce(db, ended)
    children.dismiss(db, job.id)
    db.execute(needs.delete().filter_by(job_id=job.id))
    if job.snapshot:
        blob_gc.discard(db, [job.snapshot["blob"]])
    journal.log(db, job.id, message, "error" if status == "failed" else "info")


def fail(db: Connection, job: Row[Any], failure: Failure, grace: float = 0) -> None:
    """End a job. A failed check makes its upload invalid, and fails the jobs that cite it.

    The uploaded file is kept for `grace` seconds more.
    """
    end(db, job, "failed", f"Failed: {failure.detail}", error=failure)
    if job.kind == "check":
        assets.replace_files(db, job.id, {}, grace)
        assets.update(db, job.id, status="invalid", error=failure)
        citing = select(needs.c.job_id).filter_by(asset_id=job.id)
        waiting = jobs.select().where(jobs.c.id.in_(citing), jobs.c.status == "queued")
        reason = Failure(code=failure.code, detail=f"{job.id} is invalid: {failure.detail}")
        for other in db.execute(waiting.with_for_update()).all():
            fail(db, other, reason)
