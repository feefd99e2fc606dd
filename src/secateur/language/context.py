"""What every step on a language model is given besides the model and its own options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from secateur.language.corpus import Passages
from secateur.language.model import LanguageModel
from secateur.language.runtimes import DecoderRuntime
from secateur.span import Span
from secateur.spec.events import Reporter

Kept = TypeVar("Kept")


@dataclass
class Journal:
    """The finished pieces of a step's work, in tensors and plain values. It is the step's snapshot.

    A resumed step starts again from its first line, and finds here what it need not do twice.
    """

    entries: dict[str, Any] = field(default_factory=dict)
    writes: int = 0

    def forget(self, prefix: str) -> None:
        self.entries = {k: v for k, v in self.entries.items() if not k.startswith(prefix)}


@dataclass(frozen=True, kw_only=True)
class LanguageContext:
    source: LanguageModel
    """The job's input in float, which `kl` and `agreement` are measured against."""
    teachers: Mapping[str | None, LanguageModel]
    """By a step's `teacher`. Under None is the model before any compression."""
    corpus: Passages
    runtime: DecoderRuntime
    metric: str
    seed: int
    device: torch.device
    reporter: Reporter
    journal: Journal = field(default_factory=Journal)
    scope: str = ""
    """Starts its keys in the journal."""

    def part(self, start: float, end: float, scope: str = "") -> "LanguageContext":
        """For work that takes this stretch of the progress."""
        return replace(self, reporter=Span(self.reporter, "", start, end), scope=self.scope + scope)

    def recall(self, key: str) -> Any:
        """None if it has not been kept."""
        return self.journal.entries.get(self.scope + key)

    def keep(self, key: str, value: Kept) -> Kept:
        journal = self.journal
        journal.entries[self.scope + key] = value
        journal.writes += 1
        self.reporter.snapshot(journal.writes, lambda: vars(journal))
        return value

    def once(self, key: str, work: Callable[[], Kept]) -> Kept:
        kept = self.scope + key in self.journal.entries
        return self.recall(key) if kept else self.keep(key, work())
