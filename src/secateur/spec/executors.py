"""How a search reaches other workers. The service implements this; the engine only calls it.

A task and its answer are JSON text, which only the search reads.
"""

from pathlib import Path
from typing import NamedTuple, Protocol


class SharedFiles(Protocol):
    """The cache that a search has in common with its children."""

    def fetch(self, name: str, target: Path) -> bool:
        """False where nobody has shared it, or it has been dropped."""

    def share(self, name: str, source: Path) -> None:
        """In place of any earlier file of that name."""


class Finished(NamedTuple):
    ticket: str
    answer: str | None
    """None where the child was lost."""


class Executor(SharedFiles, Protocol):
    """A search's children: copies of its job on other workers, each of which builds trials."""

    def open(self, count: int) -> None:
        """Allow so many children. They start from the next snapshot that the job offers."""

    def recruit(self) -> None:
        """Ask for as many as are allowed. They start whenever slots come free, or never."""

    def poll(self) -> list[Finished]:
        """The tasks that have ended since the last call. It may be called very often."""

    @property
    def has_room(self) -> bool:
        """Whether, at the last poll, a child was idle or another could be recruited."""

    def submit(self, task: str) -> str | None:
        """Give the task to an idle child, for a ticket. None where no child is idle."""

    def close(self) -> None:
        """End all the children, and drop the shared files."""


class Parent(SharedFiles, Protocol):
    """The search that a child works for."""

    def next_task(self) -> str:
        """Wait for it. Where no more will come, the job is stopped meanwhile."""

    def answer(self, answer: str) -> None:
        """To the latest task."""
