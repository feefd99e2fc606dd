"""A supervisor's side of a search on several workers: a parent's children, or a child's tasks."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from secateur.settings import read_settings
from secateur.spec.executors import Finished
from secateur.spec.service import UNFINISHED, Hardware
from secateur.store import children, demands, journal, shared_files
from secateur.store.errors import NotFoundError, StorageFullError
from secateur.store.tables import new_id
from secateur_workers.disk import InputCache
from secateur_workers.lease import Lease
from secateur_workers.messages import (
    Answer,
    Assign,
    Dismiss,
    Fetch,
    NextTask,
    Poll,
    Recruit,
    Request,
    Roster,
    Share,
)
from secateur_workers.process import JobProcess
from secateur_workers.turn import Turn

_MOST_FAILURES = 3
"""Of children in a row, after which a search asks for no more."""
_IDLE_SECONDS = 20
"""For which a child keeps its slot with no task, since starting another takes some seconds."""


class SearchFamily:
    """Serves a job process's requests, whether it is a parent or a child."""

    def __init__(self, lease: Lease, hardware: Hardware, copies: InputCache, turn: Turn) -> None:
        self._cache, self._children = SharedCache(lease, copies), Children(lease, hardware)
        self.mailbox = Mailbox(lease, turn.is_outranked)

    def serve(self, request: Request, process: JobProcess) -> None:
        own = self._children
        match request:
            case Share(name, path):
                self._cache.share(name, path)
            case Fetch(name, path):
                process.reply(self._cache.fetch(name, path))
            case Recruit(count):
                own.recruit(count)
                process.reply(own.roster)
            case Poll():
                process.reply((own.poll(), own.roster))
            case Assign(task):
                process.reply((own.assign(task), own.roster))
            case Dismiss():
                own.dismiss()
                process.reply()
            case NextTask():
                process.reply(self.mailbox.next_task())
            case Answer(text):
                self.mailbox.answer(text)


class SharedCache:
    """The files that a search and its children have in common."""

    def __init__(self, lease: Lease, copies: InputCache) -> None:
        self._lease, self._copies = lease, copies
        self._search = lease.job.parent or lease.job.id

    def fetch(self, name: str, target: Path) -> bool:
        def download() -> bool:
            with self._lease.store.read() as db:
                blob = shared_files.find(db, self._search, name)
            with suppress(NotFoundError, StorageFullError):  # the job then computes it again
                return bool(blob and self._copies.fetch(blob, target, keep=False))
            return False

        return self._lease.persist(download)

    def share(self, name: str, source: Path) -> None:
        blob, limit = self._lease.put(source), read_settings().cache_bytes
        self._lease.write(lambda db, _: shared_files.add(db, self._search, name, blob, limit))


class Children:
    """A parent's. It gives tasks only to those that run and are idle, so it waits for no slot."""

    def __init__(self, lease: Lease, hardware: Hardware) -> None:
        self._lease, self._hardware = lease, hardware
        self._count = self._failures = 0
        self._tickets: dict[str, str] = {}
        """By child, for those that have a task."""
        self._idle: list[str] = []
        self.roster = Roster()

    def recruit(self, count: int) -> None:
        store, queues = self._lease.store, list[str]()
        machine = demands.machine(self._hardware, on_gpus=self._lease.job.lane == "gpu")
        cores = self._hardware.cores // store.settings.cpu_slots

        def queue(db: Connection, job: Row[Any]) -> None:
            queues[:] = children.recruit(db, job, count, machine, cores)

        if self._failures < _MOST_FAILURES:
            self._lease.write(queue)
        for name in queues:
            store.wake(name)
        self._count, self.roster = count, replace(self.roster, vacancies=0)

    def poll(self) -> list[Finished]:
        rows, finished = self._lease.persist(self._read), []
        for child in rows:
            if child.answer or child.status not in UNFINISHED:
                ticket = self._tickets.pop(child.id, None)
                finished += [Finished(ticket, child.answer)] if ticket else []
                self._failures = 0 if child.answer else self._failures + (child.status == "failed")
                lost = bool(ticket) and not child.answer
                self._lease.write(partial(_settle, child=child, lost=lost))
        present = [child for child in rows if child.status in UNFINISHED]
        self._idle = [c.id for c in present if c.ready and c.id not in self._tickets]
        vacancies = self._count - len(present) if self._failures < _MOST_FAILURES else 0
        self.roster = Roster(len(self._idle), vacancies)
        return finished

    def assign(self, task: str) -> str | None:
        if not self._idle:
            return None
        child, ticket = self._idle.pop(0), new_id("task")
        self._lease.write(lambda db, _: children.assign(db, child, ticket, task))
        self._tickets[child], self.roster = ticket, replace(self.roster, idle=len(self._idle))
        return ticket

    def dismiss(self) -> None:
        self._lease.write(lambda db, job: children.dismiss(db, job.id))
        self._tickets, self._idle = {}, []

    def _read(self) -> list[Row[Any]]:
        with self._lease.store.read() as db:
            return list(children.of(db, self._lease.job.id))


def _settle(db: Connection, parent: Row[Any], *, child: Row[Any], lost: bool) -> None:
    """Take a child's answer, or take note of its end."""
    if child.answer:
        journal.log(db, parent.id, f"A trial was built by a child on {child.worker}")
    if child.status in UNFINISHED:
        children.clear(db, child.id)
        return
    children.forget(db, child.id)
    if lost or child.status == "failed":
        cost = "Its trial will be built again" if lost else "It had no trial"
        message = f"A child on {child.worker} was lost: {child.error['detail']}. {cost}"
        journal.log(db, parent.id, message, "warning")


class Mailbox:
    """A child's."""

    def __init__(self, lease: Lease, is_outranked: Callable[[], bool]) -> None:
        self._lease, self._is_outranked = lease, is_outranked
        self._ticket: str | None = None
        self._idle_since: float | None = None
        self._ranked = 0.0

    def should_leave(self) -> bool:
        """Ask between trials, which is when giving up the slot loses no work."""
        now = time.monotonic()
        if self._idle_since is None:
            return False
        if now > self._ranked + 1:
            self._ranked = now
            if self._is_outranked():
                return True
        return now > self._idle_since + _IDLE_SECONDS

    def next_task(self) -> str | None:
        if self._idle_since is None:
            self._lease.write(lambda db, job: children.open_mailbox(db, job.id))
            self._idle_since = time.monotonic()
        waiting = self._lease.persist(self._read)
        self._ticket = waiting and waiting.ticket
        return waiting and waiting.task

    def answer(self, text: str) -> None:
        ticket = self._ticket
        assert ticket
        self._lease.write(lambda db, job: children.answer(db, job.id, ticket, text))
        self._idle_since, self._ranked = time.monotonic(), 0.0

    def _read(self) -> Row[str, str] | None:
        with self._lease.store.read() as db:
            return children.unanswered(db, self._lease.job.id)
