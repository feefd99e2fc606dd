"""Status polls, by far the commonest request. Those that arrive together share their queries.

Nothing is cached: each poll is answered by queries that began after it arrived.
"""

import asyncio
from functools import partial

from fastapi import Request
from sqlalchemy import Connection

from secateur.store import jobs, waits
from secateur.store.backends import Store
from secateur_app import views
from secateur_app.access import look_up, project_of
from secateur_app.problems import RefusedError

_BATCH = 200

Poll = tuple[Request, str]
"""A request, and the id of the job that it polls."""
Answer = views.View | Exception


class Polls:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Poll, asyncio.Future[Answer]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def job(self, request: Request, job_id: str) -> views.View:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(((request, job_id), future))
        self._serving = self._serving or asyncio.create_task(self._serve())
        if isinstance(answer := await future, Exception):
            raise answer
        return answer

    async def _serve(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            try:
                answers = await look_up(self._store, partial(_answer, [poll for poll, _ in batch]))
            except Exception as error:
                answers = [error] * len(batch)
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.cancelled():
                    future.set_result(answer)
        self._serving = None


def _answer(polls: list[Poll], db: Connection) -> list[Answer]:
    rows = jobs.of_any_project(db, [job_id for _, job_id in polls])
    found, waiting = {(row.project, row.id): row for row in rows}, waits.of(db, rows)
    projects: dict[object, str] = {}

    def answer(request: Request, job_id: str) -> Answer:
        caller = tuple(request.scope["headers"])
        try:
            projects[caller] = projects.get(caller) or project_of(db, request)
        except RefusedError as refusal:
            return refusal
        row = found.get((projects[caller], job_id))
        return views.job(row, waiting) if row else jobs.not_found(job_id)

    return [answer(*poll) for poll in polls]
