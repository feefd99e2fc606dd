"""How far a job has come, in a form that another process can go on from."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from secateur.formats.storage import write_model
from secateur.loading.models import load_model
from secateur.model.module import Model
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import StepResult

VERSION = 1

_RESULTS = TypeAdapter(list[StepResult])


@dataclass
class State:
    model: Model
    """The input of the first unfinished step."""
    ancestor: Model | None = None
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

    def save(self, path: Path, partial: dict[str, Any] | None) -> None:
        saved = {
            "version": VERSION,
            "model": _pack(self.model),
            "ancestor": None if self.ancestor is None else _pack(self.ancestor),
            "int8": self.model.int8
            and torch.frombuffer(bytearray(self.model.int8), dtype=torch.uint8),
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
    def load(cls, path: Path) -> "State":
        saved = torch.load(path, map_location="cpu", weights_only=True)
        model = _unpack(saved["model"])
        if saved["int8"] is not None:
            model.int8 = saved["int8"].numpy().tobytes()
        return cls(
            model=model,
            ancestor=None if saved["ancestor"] is None else _unpack(saved["ancestor"]),
            compressed=saved["compressed"],
            tiles=saved["tiles"],
            before=saved["before"] and Measures.model_validate_json(saved["before"]),
            results=_RESULTS.validate_json(saved["results"]),
            notes=saved["notes"],
            iterations=saved["iterations"],
            partial=saved["partial"],
        )


def _pack(model: Model) -> Tensor:
    """The bytes of the model's own file, whose format later releases keep reading."""
    with TemporaryDirectory() as folder:
        write_model(model, path := Path(folder, "model.safetensors"))
        return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)


def _unpack(data: Tensor) -> Model:
    with TemporaryDirectory() as folder:
        data.numpy().tofile(path := Path(folder, "model.safetensors"))
        return load_model(path)
