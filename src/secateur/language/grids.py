"""GGUF's quantised types: the values that each can hold, and its bytes.

In all of them a weight is `step * level + base`, with one step and base for a block of a row. The
k-quants store those as whole multiples of one float for every 256 weights. The `gguf` package reads
every type, but writes only the simplest, and never from levels that were chosen elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

FLOAT = "F16"
"""The type of a matrix that is not rounded."""

_STRETCHES = (0.88, 0.92, 0.96, 1.0, 1.04, 1.08, 1.13, 1.2)
"""Where a block's largest weight is tried, as a share of the outermost level."""
_ROWS = 4096  # decoded at once, since the library's temporaries are several times the result


class Scales(NamedTuple):
    """One number for each block, as `unit * multiples`."""

    unit: Tensor
    """(groups, 1), in float16. A group is what GGUF calls a block: 32 weights, or 256."""
    multiples: Tensor
    """(groups, blocks in a group)"""

    def per_block(self) -> Tensor:
        return self.unit.float() * self.multiples


class _Fields(NamedTuple):
    """What a type's layout is made of, with a row for each group. The names are ggml's."""

    q: Tensor
    d: Tensor
    scales: Tensor
    dmin: Tensor
    mins: Tensor


@dataclass(frozen=True)
class Grid:
    name: str
    levels: range | tuple[int, ...]
    layout: Callable[[_Fields], tuple[Tensor, ...]]
    block: int = 32
    has_base: bool = False
    multiples: range | None = None
    """For a k-quant, the whole numbers that a step or a base is stored as."""

    @property
    def group(self) -> int:
        """Rows must be a multiple of this long."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][0]

    def nearest(self, values: Tensor) -> Tensor:
        """The closest level to each. It overwrites `values`."""
        low, high = self.levels[0], self.levels[-1]
        if isinstance(self.levels, range):
            return values.round_().clamp_(low, high)
        places = values.clamp_(low, high).sub_(low).mul_(2).int()
        return self._lookup.to(values.device).index_select(0, places.flatten()).view_as(values)

    def fit(self, weight: Tensor, importance: Tensor) -> tuple[Scales, Scales]:
        """The steps and bases with the least squared error, where columns differ in importance."""
        blocks = weight.unflatten(1, (-1, self.block))
        shares = importance.view(-1, self.block) + 1e-30
        step, base = self._search(blocks, shares / shares.sum(1, keepdim=True))
        if self.multiples is None:
            return self._stored(step), self._stored(base)
        negated = self._stored(-base.clamp(max=0))  # a k-quant can only subtract its base
        return self._stored(step), negated._replace(unit=-negated.unit)

    def pack(self, levels: Tensor, steps: Scales, bases: Scales) -> Tensor:
        """(rows, bytes), as the file holds them."""
        table = torch.tensor(self.levels, dtype=levels.dtype, device=levels.device)
        codes = torch.bucketize(levels.contiguous(), table).view(-1, self.group).to(torch.uint8)
        dmin = bases.unit if self.multiples is None else -bases.unit
        fields = _Fields(
            codes,
            steps.unit.view(torch.uint8),
            steps.multiples.to(torch.int8).view(torch.uint8),
            dmin.view(torch.uint8),
            bases.multiples.to(torch.uint8),
        )
        return torch.cat(self.layout(fields), 1).view(len(levels), -1).cpu()

    @cached_property
    def _lookup(self) -> Tensor:
        """The nearest level for each half unit. Between whole levels, that decides it."""
        levels = torch.tensor(self.levels, dtype=torch.float32)
        halves = torch.arange(self.levels[0], self.levels[-1] + 0.5, 0.5) + 0.25
        return levels[torch.bucketize(halves, (levels[1:] + levels[:-1]) / 2)]

    def _search(self, blocks: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """For each try at the levels, least squares gives the step, and how much it explains."""

        def mean(values: Tensor) -> Tensor:
            return (values * shares).sum(2, keepdim=True)

        low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        if self.has_base:
            low = low.clamp(max=0)
            spanned, ends, centre = (blocks - low) / (high - low), self.levels[-1:], mean(blocks)
        else:  # the step's sign is free, so the largest weight may take either end
            spanned = blocks / torch.where(high > -low, high, low)
            ends, centre = (self.levels[0], self.levels[-1]), torch.zeros_like(low)
        tries = [end * stretch for end in ends for stretch in _STRETCHES]
        if len(self.levels) > 64:  # clipping gains nothing on so fine a grid
            tries = [ends[-1]]
        spanned, weighted = spanned.nan_to_num_(0), (blocks - centre) * shares
        best, step, base = (torch.zeros_like(low) for _ in range(3))
        for reach in tries:
            levels = self.nearest(spanned * reach)
            middle = mean(levels) if self.has_base else 0
            product = (levels * weighted).sum(2, keepdim=True)
            fitted = product / (mean(levels.square_()) - middle**2).clamp_(min=1e-4)
            better = fitted * product >= best
            best, step = (fitted * product).where(better, best), fitted.where(better, step)
            base = (centre - fitted * middle).where(better, base)
        return step, base

    def _stored(self, values: Tensor) -> Scales:
        values = values.reshape(-1, self.group // self.block)
        if (whole := self.multiples) is None:
            return Scales(values.half(), torch.ones_like(values))
        largest = values.gather(1, values.abs().argmax(1, keepdim=True))
        unit = (largest / (whole[0] or whole[-1])).half()
        multiples = (values / unit).nan_to_num_(0).round_().clamp_(whole[0], whole[-1])
        return Scales(unit, multiples)


class Rounded(NamedTuple):
    """A matrix in one of the types."""

    type: str
    blocks: Tensor
    """(rows, bytes)"""

    def values(self, rows: Tensor | None = None) -> Tensor:
        """In float32, as the `gguf` package reads them."""
        blocks = self.blocks if rows is None else self.blocks[rows]
        kind = gguf.GGMLQuantizationType[self.type]
        values = torch.empty(gguf.quant_shape_from_byte_shape(blocks.shape, kind))
        for part, into in zip(blocks.split(_ROWS), values.split(_ROWS), strict=True):
            into.copy_(torch.from_numpy(gguf.dequantize(part.numpy(), kind)))
        return values


def row_bytes(kind: str, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return columns // weights * size


def _bits(codes: Tensor, width: int, span: int) -> Tensor:
    """The low `width` bits of each code. Codes that lie `span` apart share a byte."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=codes.device)[:, None]
    parts = (codes & (2**width - 1)).view(len(codes), -1, len(shifts), span)
    return (parts << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _six_bits(f: _Fields) -> Tensor:
    """Eight steps and eight bases in twelve bytes."""
    heads = [each[:, :4] | (each[:, 4:] >> 4 << 6) for each in (f.scales, f.mins)]
    return torch.cat([*heads, (f.scales[:, 4:] & 15) | (f.mins[:, 4:] << 4)], 1)


def _q3_k(f: _Fields) -> tuple[Tensor, ...]:
    scales = f.scales + 32
    return (
        _bits(f.q >> 2, 1, 32),
        _bits(f.q, 2, 32),
        _bits(scales, 4, 8),
        _bits(scales >> 4, 2, 4),
        f.d,
    )


def _iq4_xs(f: _Fields) -> tuple[Tensor, ...]:
    scales = f.scales + 32
    return f.d, _bits(scales >> 4, 2, 1), _bits(scales, 4, 1), _bits(f.q, 4, 16)


_NON_LINEAR = gguf.quants.IQ4_NL.kvalues

GRIDS = {
    grid.name: grid
    for grid in (
        Grid(
            "Q2_K",
            range(4),
            lambda f: (f.scales | (f.mins << 4), _bits(f.q, 2, 32), f.d, f.dmin),
            block=16,
            has_base=True,
            multiples=range(16),
        ),
        Grid("Q3_K", range(-4, 4), _q3_k, block=16, multiples=range(-32, 32)),
        Grid("IQ4_XS", _NON_LINEAR, _iq4_xs, multiples=range(-32, 32)),
        Grid("IQ4_NL", _NON_LINEAR, lambda f: (f.d, _bits(f.q, 4, 16))),
        Grid("Q4_0", range(-8, 8), lambda f: (f.d, _bits(f.q, 4, 16))),
        Grid(
            "Q4_K",
            range(16),
            lambda f: (f.d, f.dmin, _six_bits(f), _bits(f.q, 4, 32)),
            has_base=True,
            multiples=range(64),
        ),
        Grid("Q4_1", range(16), lambda f: (f.d, f.dmin, _bits(f.q, 4, 16)), has_base=True),
        Grid("Q5_0", range(-16, 16), lambda f: (f.d, _bits(f.q >> 4, 1, 1), _bits(f.q, 4, 16))),
        Grid(
            "Q5_K",
            range(32),
            lambda f: (f.d, f.dmin, _six_bits(f), _bits(f.q >> 4, 1, 32), _bits(f.q, 4, 32)),
            has_base=True,
            multiples=range(64),
        ),
        Grid(
            "Q5_1",
            range(32),
            lambda f: (f.d, f.dmin, _bits(f.q >> 4, 1, 1), _bits(f.q, 4, 16)),
            has_base=True,
        ),
        Grid(
            "Q6_K",
            range(-32, 32),
            lambda f: (_bits(f.q, 4, 64), _bits(f.q >> 4, 2, 32), f.scales, f.d),
            block=16,
            multiples=range(-128, 128),
        ),
        Grid("Q8_0", range(-127, 128), lambda f: (f.d, f.q - 127)),
    )
}
"""By rising size."""


def types_for(columns: int) -> list[str]:
    """Those that can hold rows of this length."""
    return [*(name for name, grid in GRIDS.items() if columns % grid.group == 0), FLOAT]
