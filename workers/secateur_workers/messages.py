"""What a supervisor and its job process tell each other, beside the pipeline's own events.

The job process reads and writes local files only. Its supervisor does all the storing.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from secateur.spec.events import Log, Point, Progress, Timing, Tried
from secateur.spec.service import Failure
from secateur.store.space import ran_out
from secateur_workers.hub import HubAccess


@dataclass(frozen=True)
class Source:
    """The arguments of `load_model` or `load_dataset`."""

    path: Path | None
    options: dict[str, Any]


@dataclass(frozen=True)
class Check:
    """Read an upload and describe it."""

    kind: str
    source: Source


@dataclass(frozen=True)
class Continued:
    """The job that a step's `continue_from` names."""

    outcome: dict[str, Any]
    model: Source | None


@dataclass(frozen=True)
class Run:
    """Run a job's steps."""

    job: dict[str, Any]
    model: Source | None
    dataset: Source | None
    teachers: dict[str, Source]
    ancestor: Source | None
    earlier: dict[str, Continued]
    resume: Path | None
    is_child: bool = False
    """Whether it only builds trials, for the search that saved `resume`."""


@dataclass(frozen=True)
class Order:
    work: Check | Run | None
    """None only shows that a job process can start."""
    folder: Path
    """Scratch space, removed after the attempt."""
    environment: dict[str, str]
    threads: int | None
    """None leaves the count to torch."""
    snapshot_seconds: float
    hub_access: HubAccess = "anonymous"


@dataclass(frozen=True)
class Product:
    """A model or dataset that the job process wrote, for the supervisor to store."""

    details: dict[str, Any]
    files: dict[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class SnapshotSaved:
    path: Path
    iterations: int


@dataclass(frozen=True)
class CheckpointSaved:
    product: Product
    step: int
    iteration: int
    offered: bool = False
    """Whether it is a finished model, which the step's result lists at `iteration`."""


@dataclass(frozen=True)
class Succeeded:
    product: Product | None
    """None where a job leaves its model as it was."""
    outcome: dict[str, Any] = field(default_factory=dict)
    previews: dict[str, Any] = field(default_factory=dict)
    dataset: Product | None = None
    """What a `condense` step made."""


@dataclass(frozen=True)
class Failed:
    """The work cannot be done, and another attempt would fare no better."""

    failure: Failure


@dataclass(frozen=True)
class Stopped:
    """The job was asked to stop, and has saved all that it could."""


@dataclass(frozen=True)
class Died:
    """The process crashed or was killed. Another attempt may succeed."""

    reason: str
    lapsed: bool = False
    """Whether its guard killed it because the lease was not renewed."""


@dataclass(frozen=True)
class Hindered:
    """The worker, and not the job, is why the attempt cannot go on."""

    reason: str
    full: bool = False
    """Whether a disk ran out of space."""
    gpus: tuple[str, ...] = ()
    """Those that have stopped working."""

    @classmethod
    def by(cls, error: BaseException) -> Self:
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        if ran_out(error):
            return cls(f"the worker's disk is full{where}", full=True)
        what = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        return cls(f"the worker cannot run a job ({what}{where})")


# A search on several workers. The process waits for a reply to each, but `Share` and `Answer`.


@dataclass(frozen=True)
class Share:
    name: str
    path: Path


@dataclass(frozen=True)
class Fetch:
    name: str
    path: Path


@dataclass(frozen=True)
class Recruit:
    count: int


@dataclass(frozen=True)
class Poll:
    """Asks for the tasks that have ended."""


@dataclass(frozen=True)
class Assign:
    task: str


@dataclass(frozen=True)
class Dismiss:
    """Ends all the children."""


@dataclass(frozen=True)
class Roster:
    """In each reply to a parent: how many children are idle, and how many more it may recruit."""

    idle: int = 0
    vacancies: int = 0


@dataclass(frozen=True)
class NextTask:
    """A child is idle."""


@dataclass(frozen=True)
class Answer:
    text: str


Request = Share | Fetch | Recruit | Poll | Assign | Dismiss | NextTask | Answer
Ending = Succeeded | Failed | Stopped | Died | Hindered
Message = (
    Log | Progress | Point | Tried | Timing | SnapshotSaved | CheckpointSaved | Request | Ending
)
