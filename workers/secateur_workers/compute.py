"""The job process: the only part of the service that reads uploads or runs torch."""

import json
import os
import signal
import socket
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from secateur.context import EarlierJob
from secateur.data.loading import load_dataset
from secateur.data.saving import deliver_dataset, write_splits
from secateur.memory import is_out_of_memory
from secateur.model.module import Model
from secateur.pipeline import execute
from secateur.pipeline.models import (
    AnyModel,
    counts,
    deliver,
    deliver_archive,
    load_model,
    precision_of,
    previews_of,
)
from secateur.pipeline.result import Result
from secateur.report import previews
from secateur.report.usage import PLAN_FILE
from secateur.spec.base import Record
from secateur.spec.condensation import CondenseResult
from secateur.spec.errors import SecateurError
from secateur.spec.events import Log, Progress, Savable
from secateur.spec.jobs import Job, Outcome
from secateur.spec.service import MODEL_FILE, SPLITS_FILE, Failure
from secateur.store import space
from secateur_workers import hub, scratch, threads
from secateur_workers.messages import (
    Check,
    Continued,
    Died,
    Ending,
    Failed,
    Hindered,
    Order,
    Product,
    Run,
    Source,
    Stopped,
    Succeeded,
)
from secateur_workers.relay import Relay, Suspended
from secateur_workers.remote import ChildExecutor, RemoteParent

_SILENT_SERVER_SECONDS = 60


def main(order: Order, pipe: Connection) -> None:
    threads.release(order.threads)
    relay = Relay(order, pipe, _keep, _deliver)
    ending: Ending
    try:
        hub.confine(order.hub_access, order.folder / "hub")
        if order.work is None:
            ending = Stopped()
        elif isinstance(order.work, Check):
            socket.setdefaulttimeout(_SILENT_SERVER_SECONDS)  # torch.hub would wait for ever
            ending = _check(order.work, order.folder)
        else:
            signal.signal(signal.SIGTERM, relay.stop)
            # Loader processes are forked from this one, and are stopped by that same signal.
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
            ending = _run(order.work, order.folder, relay)
    except Suspended:
        ending = Stopped()
    except BaseException as error:  # Rust's panics are no `Exception`
        ending = _hindrance(error, order) or _explain(error)
    relay.send(ending)


def _check(check: Check, folder: Path) -> Succeeded:
    if check.kind == "model":
        model = _model(check.source)
        # Uploaded weights must pass the test against chance.
        if isinstance(model, Model) and model.card.weights == "captured":
            model.card = model.card.model_copy(update={"weights": "given"})
        return Succeeded(_keep(model, folder / "checked"), {}, _plain(previews_of(model)))
    dataset = load_dataset(check.source.path, **check.source.options)
    product = Product({"summary": _plain(dataset.summary)})
    return Succeeded(product, {}, _plain(previews.of_dataset(dataset)))


def _run(run: Run, folder: Path, relay: Relay) -> Succeeded:
    job = Job.parse(run.job)
    result = execute(
        job,
        model=_model(run.model) if run.model else None,
        dataset=load_dataset(run.dataset.path, **run.dataset.options) if run.dataset else None,
        teachers={name: _model(source) for name, source in run.teachers.items()},
        ancestor=_model(run.ancestor) if run.ancestor else None,
        earlier={name: _earlier(continued) for name, continued in run.earlier.items()},
        on_event=relay,
        resume=run.resume,
        executor=ChildExecutor(relay),
        parent=RemoteParent(relay) if run.is_child else None,
    )
    outcome, shown = _plain(result.outcome), _plain(result._report.previews)
    dataset = _condensed(result, folder / "condensed")
    if result.model is None or not job.changes_model:
        return Succeeded(None, outcome, shown, dataset)
    relay(Progress(None, "exporting", 1.0, None))
    (folder / "delivery").mkdir()
    delivery = deliver(result.model, folder / "delivery")
    archive = deliver_archive(result.model, folder / "delivery")
    for note in (notes := delivery.notes + archive.notes):
        relay.send(Log(None, note, "warning"))
    outcome["notes"] += notes
    files = {**delivery.files, **archive.files, PLAN_FILE: folder / "delivery" / PLAN_FILE}
    files[PLAN_FILE].write_text(json.dumps(result.outcome.plan, indent=2), "utf-8")
    return Succeeded(Product(_details(result.model), files), outcome, shown, dataset)


def _earlier(continued: Continued) -> EarlierJob:
    models = [_model(continued.model)] if continued.model else []
    return EarlierJob(
        Outcome.model_validate(continued.outcome), [m for m in models if isinstance(m, Model)]
    )


def _condensed(result: Result, folder: Path) -> Product | None:
    if result.dataset is None:
        return None
    (step,) = (step for step in result.steps if isinstance(step, CondenseResult))
    files = deliver_dataset(result.dataset, folder) | {SPLITS_FILE: folder / SPLITS_FILE}
    write_splits(result.dataset, files[SPLITS_FILE], step.image_size)
    return Product({"summary": _plain(load_dataset(files[SPLITS_FILE]).summary)}, files)


def _model(source: Source) -> AnyModel:
    return load_model(source.path, **source.options)


def _keep(model: Savable, stem: Path) -> Product:
    """Save a model as `model.safetensors` only."""
    assert isinstance(model, AnyModel)
    path = stem.with_suffix(".safetensors")
    model.save(path)
    return Product(_details(model), {MODEL_FILE: path})


def _deliver(model: Savable, folder: Path) -> Product:
    """Write a model in every format that can express it."""
    assert isinstance(model, AnyModel)
    return Product(_details(model), deliver(model, folder).files)


def _details(model: AnyModel) -> dict[str, Any]:
    return {
        "card": _plain(model.card),
        **counts(model),
        "precision": precision_of(model),
    }


def _plain(record: Record) -> dict[str, Any]:
    return from_json(record.model_dump_json())


def _hindrance(error: BaseException, order: Order) -> Hindered | None:
    """The worker's own trouble, which the engine may have taken for a fault of an input."""
    if not scratch.is_intact(order.folder):
        return Hindered("the job's scratch files were removed from the worker")
    if space.ran_out(error) or any(map(space.is_full, (order.folder, Path(tempfile.gettempdir())))):
        return Hindered("the worker's disk is full", full=True)
    return None


def _explain(error: BaseException) -> Failed | Died:
    if isinstance(error, SecateurError):
        return Failed(Failure(code=error.code, detail=str(error)))
    traceback.print_exc()
    summary = str(error).strip().partition("\n")[0][:500]
    if is_out_of_memory(error) or "allocate memory" in summary:
        detail = "the job ran out of memory; use a smaller batch or input, or a larger worker"
        return Failed(Failure(code="out_of_memory", detail=detail))
    # Retry: it may be a bug, but a killed subprocess or a lost GPU looks the same.
    return Died(f"its process failed with {type(error).__name__}: {summary}")
