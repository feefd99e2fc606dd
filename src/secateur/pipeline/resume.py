"""How far a job has come, in a form that another process can go on from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from pydantic import TypeAdapter
from torch import Tensor

from secateur.spec.evaluation import Measures
from secateur.spec.jobs import StepResult

VERSION = 1

_RESULTS = TypeAdapter(list[StepResult])


Held = TypeVar("Held")


class Packing(Protocol[Held]):
    """Turns one kind of model into tensors and plain values, and back."""

    def pack(self, model: Held) -> Any: ...

    def unpack(self, packed: Any) -> Held: ...


@dataclass
class State(Generic[Held]):
    model: Held
    """The input of the first unfinished step."""
    packing: Packing[Held]
    ancestor: Held | None = None
    """The last model before any compression, where that is not the job's input."""
    compressed: bool = False
    tiles: Tensor | None = None
    """What a `condense` step made, which the steps after it train on."""
    before: Measures | None = None
    results: list[StepResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    iterations: int = 0
    """Optimiser steps in the finished steps."""
    partial: dict[str, Any] | None = None
    """What the unfinished step had saved of itself."""
    needs_int8: bool = False
    """The snapshot held int8 as an ONNX file beside a version 1 model, so it is made again."""

    def save(self, path: Path, partial: dict[str, Any] | None) -> None:
        saved = {
            "version": VERSION,
            "model": self.packing.pack(self.model),
            "ancestor": None if self.ancestor is None else self.packing.pack(self.ancestor),
            "compressed": self.compressed,
            "tiles": self.tiles,
            "before": self.before and self.before.model_dump_json(),
            "results": _RESULTS.dump_json(self.results).decode(),
            "notes": self.notes,
            "iterations": self.iterations,
            "partial": partial,
        }
        torch.save(saved, path)

    @classmethod
    def load(cls, path: Path, packing: Packing[Held]) -> "State[Held]":
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return cls(
            model=packing.unpack(saved["model"]),
            packing=packing,
            ancestor=None if saved["ancestor"] is None else packing.unpack(saved["ancestor"]),
            compressed=saved["compressed"],
            tiles=saved["tiles"],
            before=saved["before"] and Measures.model_validate_json(saved["before"]),
            results=_RESULTS.validate_json(saved["results"]),
            notes=saved["notes"],
            iterations=saved["iterations"],
            partial=saved["partial"],
            needs_int8=saved.get("int8") is not None,
        )
