"""A decoder as plain data: its config, its tensors and its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from secateur.language.families import EMBEDDING, OUTPUT, POSITIONS, DecoderShape
from secateur.language.grids import FLOAT, Rounded, row_bytes
from secateur.spec.models import Card

Types = Mapping[str, str]
"""The GGUF type of each matrix, by its tensor's name."""


@dataclass(frozen=True, eq=False, repr=False)
class Decoder:
    """Nothing changes one in place, so a model and those made from it share their tensors."""

    architecture: DecoderShape
    weights: Mapping[str, Tensor]
    """By GGUF's names, on the CPU, in the source's precision. Matrices are (outputs, inputs)."""
    tokenizer: Any
    generation: Mapping[str, Any]
    """The source's `generation_config.json`."""
    card: Card
    rounded: Mapping[str, Rounded] = field(default_factory=dict)
    """The matrices that its deployed file holds in a quantised type."""
    runtime: str | None = None
    """The target of the job that made it."""

    @property
    def head(self) -> str:
        """The matrix that gives the logits, which is the embedding where the two are tied."""
        return OUTPUT if OUTPUT in self.weights else EMBEDDING

    @property
    def matrices(self) -> dict[str, torch.Size]:
        """The tensors that can be quantised."""
        return {n: t.shape for n, t in self.weights.items() if t.ndim == 2 and n != POSITIONS}

    @property
    def types(self) -> dict[str, str]:
        return dict.fromkeys(self.matrices, FLOAT) | {n: r.type for n, r in self.rounded.items()}

    @property
    def params(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    @property
    def multiplied(self) -> dict[str, int]:
        """Each matrix's multiply-accumulates for one token. Looking an embedding up takes none."""
        shapes = self.matrices.items()
        return {name: s.numel() * (name != EMBEDDING or name == self.head) for name, s in shapes}

    @property
    def macs(self) -> int:
        return sum(self.multiplied.values())

    @property
    def tokens(self) -> int:
        """The ids that both the tokenizer and the embedding have. Either may have spare ones."""
        return min(len(self.tokenizer), len(self.weights[EMBEDDING]))

    @property
    def opening(self) -> list[int]:
        """What its tokenizer puts before every text."""
        first = self.tokenizer.bos_token_id
        return [first] if self.tokenizer("a").input_ids[:1] == [first] else []

    def tensor(self, name: str, rows: Tensor | None = None) -> Tensor:
        """In float32, with the values that the deployed file has."""
        if name in self.rounded:
            return self.rounded[name].values(rows)
        return (self.weights[name] if rows is None else self.weights[name][rows]).float()

    def layer_names(self) -> dict[str, str]:
        """Each matrix's tensor, by what a user calls its layer."""
        return {self.architecture.family.layer_name(name): name for name in self.matrices}

    def in_float(self) -> Self:
        return replace(self, rounded={}) if self.rounded else self

    def blank(self, types: Types) -> Self:
        """With zeros in those types: a file of the right size and speed, at no cost."""
        shapes = self.matrices
        rounded = {
            name: Rounded(
                kind,
                torch.zeros(shapes[name][0], row_bytes(kind, shapes[name][1]), dtype=torch.uint8),
            )
            for name, kind in types.items()
            if kind != FLOAT
        }
        return replace(self, rounded=rounded)
