"""What every step is given besides its model and its own options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from secateur.cache import Cache
from secateur.cost.bench import Bench
from secateur.data.feed import Feed
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Reporter
from secateur.spec.executors import Executor, Parent
from secateur.spec.jobs import Outcome
from secateur.spec.profiling import Profile


@dataclass(frozen=True)
class EarlierJob:
    """A finished job that `continue_from` names."""

    outcome: Outcome
    models: Sequence[Model] = ()
    """Any that it delivered, which then need not be built again."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """The inputs of a job, and where it computes and reports."""

    source: Model
    """The job's input model."""
    feed: Feed | None = None
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    devices: int = 1
    reporter: Reporter = field(default_factory=Reporter)
    teachers: Mapping[str, Model] = field(default_factory=dict)
    """The models that steps name as their `teacher`."""
    ancestor: Model | None = None
    """The model that `source` was compressed from, where an earlier job made `source`."""
    bench: Bench = field(default_factory=Bench)
    """Measures latency and energy on the job's target."""
    readings: Profile | None = None
    """The latest step before this one that was given costs measured elsewhere."""
    unseen: Split | None = None
    """Images set aside to judge a `max_drop` by."""
    earlier: Mapping[str, EarlierJob] = field(default_factory=dict)
    """The jobs that steps name as their `continue_from`."""
    cache: Cache = field(default_factory=Cache)
    """Where steps keep their statistics. Outside a search it keeps nothing."""
    executor: Executor | None = None
    """Other workers that may build a search's trials."""
    parent: Parent | None = None
    """In such a worker: the search that it builds trials for, in place of searching."""

    @property
    def data(self) -> Feed:
        """The feed, for a step that cannot do without."""
        if self.feed is None:
            raise InvalidRequestError("dataset: this step needs data; give some as `dataset`")
        return self.feed
