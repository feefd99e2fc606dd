"""A job process's side of a search on several workers. Its supervisor does the storing."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from secateur.spec.events import Progress
from secateur.spec.executors import Finished
from secateur_workers.messages import (
    Answer,
    Assign,
    Dismiss,
    Fetch,
    NextTask,
    Poll,
    Recruit,
    Roster,
    Share,
)
from secateur_workers.relay import Relay

_POLL_SECONDS = 0.2


class RemoteFiles:
    """Implements `SharedFiles`. A file that does not fit on this disk is merely not shared."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def fetch(self, name: str, target: Path) -> bool:
        fetched = self._relay.new_path()
        with suppress(OSError):
            if self._relay.ask(Fetch(name, fetched)):
                shutil.copyfile(fetched, target)  # it may be a link to a blob that is dropped
                fetched.unlink()
                return True
        return False

    def share(self, name: str, source: Path) -> None:
        with suppress(OSError):
            self._relay.send(Share(name, Path(shutil.copyfile(source, self._relay.new_path()))))


class ChildExecutor(RemoteFiles):
    """Implements `Executor` with child jobs."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._count, self._due = 0, 0.0
        self._roster = Roster()

    def open(self, count: int) -> None:
        self._count, self._roster = count, Roster()
        self._relay.save_next_snapshot()

    def recruit(self) -> None:
        self._roster = self._relay.ask(Recruit(self._count))

    def poll(self) -> list[Finished]:
        if time.monotonic() < self._due:
            return []
        finished, self._roster = self._relay.ask(Poll())
        self._due = time.monotonic() + _POLL_SECONDS
        return finished

    @property
    def has_room(self) -> bool:
        return bool(self._roster.idle or self._roster.vacancies)

    def submit(self, task: str) -> str | None:
        ticket, self._roster = self._relay.ask(Assign(task))
        return ticket

    def close(self) -> None:
        self._relay.ask(Dismiss())


class RemoteParent(RemoteFiles):
    """Implements `Parent`. The supervisor kills a child that is to give up its slot."""

    def next_task(self) -> str:
        while (task := self._relay.ask(NextTask())) is None:
            self._relay(Progress(None, "waiting", 0.0, None))  # which heeds a shutdown
            time.sleep(_POLL_SECONDS / 2)
        return task

    def answer(self, answer: str) -> None:
        self._relay.send(Answer(answer))
