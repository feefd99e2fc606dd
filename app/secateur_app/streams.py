"""Server-sent events. A stream reads the database only when its job has changed.

One task looks for changes on behalf of all streams, so idle ones cost next to nothing.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pydantic_core
from fastapi import Request
from sqlalchemy import Connection, Row

from secateur.spec.service import UNFINISHED
from secateur.store import jobs, journal, keys, waits
from secateur.store.backends import Store
from secateur.store.errors import StoreError
from secateur.store.paging import PageWindow
from secateur_app import views
from secateur_app.access import look_up, project_of
from secateur_app.problems import RefusedError

_POLL_SECONDS = 0.5
_KEEPALIVE_SECONDS = 15


class Streams:
    def __init__(self, store: Store, closing: Callable[[], bool]) -> None:
        self._store, self._closing = store, closing
        self._open: dict[asyncio.Event, str] = {}
        """Each stream's alarm, and the id of its job."""
        self._watching: asyncio.Task[None] | None = None

    def check_room(self) -> None:
        if len(self._open) >= (limit := self._store.settings.max_event_streams):
            raise RefusedError(
                429,
                "too_many_streams",
                f"this API already serves {limit} event streams, which is the limit; "
                "poll the job instead, or raise SECATEUR_MAX_EVENT_STREAMS",
            )

    async def follow(self, request: Request, job_id: str, after: int) -> AsyncIterator[bytes]:
        """The job's log from line `after`, its progress, and last its end."""

        def look(db: Connection) -> tuple[views.View, list[Row[Any]], bool]:
            # The job before its log, so that no line of a job that has ended can be missed.
            row = jobs.get(db, project_of(db, request), job_id)
            job = views.job(row, waits.of(db, [row]))
            return job, *journal.read_log(db, job_id, PageWindow(500, after))

        progress = None
        with self._subscribed(job_id) as changed:
            while not self._closing():
                changed.clear()
                try:
                    job, lines, more = await look_up(self._store, look)
                except (StoreError, RefusedError):
                    return  # the client connects again, and is then told what is wrong
                frames = [_frame(f"id: {line.id}", views.event(line)) for line in lines]
                after = lines[-1].id if lines else after
                if job["status"] not in UNFINISHED and not more:
                    yield b"".join([*frames, _frame("event: end", job)])
                    return
                if job["progress"] != progress:
                    progress = job["progress"]
                    frames.append(_frame("event: progress", progress))
                if frames:
                    yield b"".join(frames)
                while not (more or await _is_set_soon(changed)):
                    yield b": waiting\n\n"

    @contextmanager
    def _subscribed(self, job_id: str) -> Iterator[asyncio.Event]:
        self._open[changed := asyncio.Event()] = job_id
        self._watching = self._watching or asyncio.create_task(self._watch())
        try:
            yield changed
        finally:
            del self._open[changed]

    async def _watch(self) -> None:
        before: dict[str, object] = {}
        try:
            while self._open:
                await asyncio.sleep(_POLL_SECONDS)
                now: dict[str, object] = {}
                with suppress(StoreError):
                    now = await look_up(self._store, partial(_marks, set(self._open.values())))
                for changed, job_id in self._open.items():
                    if job_id not in now or now[job_id] != before.get(job_id) or self._closing():
                        changed.set()
                before = now
        finally:
            self._watching = None


def _marks(job_ids: set[str], db: Connection) -> dict[str, object]:
    """For each job, a value that changes whenever its streams have to look again."""
    access = keys.revision(db)  # a revoked key ends its streams
    return {row.id: (access, *row) for row in journal.latest(db, job_ids)}


async def _is_set_soon(event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_KEEPALIVE_SECONDS):
            await event.wait()
    return event.is_set()


def _frame(head: str, data: Any) -> bytes:
    return b"%s\ndata: %s\n\n" % (head.encode(), pydantic_core.to_json(data))
