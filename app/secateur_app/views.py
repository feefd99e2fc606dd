"""Rows as the records of `secateur.spec.service`, in plain dictionaries."""

from typing import Any

from sqlalchemy import Row

from secateur.store import names
from secateur.store.database import moment
from secateur.store.waits import Wait

View = dict[str, Any]

_ADDED_FIELDS = {"metric": None, "require": None, "priority": 0, "webhook": None}
"""What the requests that earlier releases stored may lack."""


def asset(row: Row[Any]) -> View:
    files = {
        name: {"size": blob["size"], "sha256": blob["sha256"]} for name, blob in row.files.items()
    }
    unknown = ("card", "macs", "params", "precision") if row.kind == "model" else ("summary",)
    return {
        "id": row.id,
        "name": row.name,
        "label": names.label(row._mapping),
        "status": row.status,
        "error": row.error,
        "options": row.options,
        **dict.fromkeys(unknown),
        **{key: value for key, value in row.details.items() if key != "previews"},
        "files": files,
        "lineage": row.lineage,
        "created_at": moment(row.created_at),
    }


def job(row: Row[Any], waits: dict[str, Wait]) -> View:
    wait = waits.get(row.id)
    return {
        "id": row.id,
        "status": row.status,
        "waiting_for": wait and wait.reason,
        "ahead": wait and wait.ahead,
        **_ADDED_FIELDS,
        **row.request,
        "attempt": max(row.attempt, 1),
        "resumed_from": row.resumed_from,
        "worker": row.worker,
        "progress": row.progress,
        "error": row.error,
        "result": row.result,
        "created_at": moment(row.created_at),
        "started_at": moment(row.started_at),
        "finished_at": moment(row.finished_at),
    }


def event(row: Row[Any]) -> View:
    return {
        "id": row.id,
        "time": moment(row.time),
        "level": row.level,
        "step": row.step,
        "message": row.message,
    }


def point(row: Row[Any]) -> View:
    return {"id": row.id, "step": row.step, "iteration": row.iteration, "values": row.values}
