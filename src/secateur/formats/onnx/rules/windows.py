"""Convolutions and pooling. ATen pads both sides alike, so uneven padding becomes a node."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Self

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Ref, Rule, require


@dataclass(frozen=True)
class Window:
    """A number for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, g: GraphBuilder, op: Op, kernel: list[int], *, transposed: bool = False) -> Self:
        rank = len(kernel)
        require(1 <= rank <= 3, f"{rank} spatial axes")
        strides, dilations = op["strides"] or [1] * rank, op["dilations"] or [1] * rank
        pads = op["pads"] or [0] * 2 * rank
        if not (op["auto_pad"].startswith("SAME") or op["output_shape"]):
            return cls(kernel, strides, dilations, pads[:rank], pads[rank:])
        totals = []
        for axis, (side, stride) in enumerate(zip(g.shape(op.x)[2:], strides, strict=True)):
            reach = (kernel[axis] - 1) * dilations[axis] + 1
            if transposed:
                wanted = op["output_shape"][axis - rank] if op["output_shape"] else side * stride
                extra = op["output_padding"][axis] if op["output_padding"] else 0
                totals.append((side - 1) * stride + extra + reach - wanted)
            else:
                totals.append(max((-(-side // stride) - 1) * stride + reach - side, 0))
        less = [total // 2 for total in totals]
        more = [total - total // 2 for total in totals]
        if op["auto_pad"] == "SAME_UPPER":
            return cls(kernel, strides, dilations, less, more)
        return cls(kernel, strides, dilations, more, less)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def pools_natively(self) -> bool:
        """Whether ATen's pools can do the padding themselves."""
        within = all(2 * pad <= size for pad, size in zip(self.before, self.kernel, strict=True))
        return within and self.before == self.after

    def pad(self, g: GraphBuilder, x: Ref, value: float = 0.0) -> Any:
        return g.call("pad", x, last_axis_first(self.before, self.after), "constant", value)


def last_axis_first(before: list[Any], after: list[Any]) -> list[Any]:
    """Margins in the order that `aten.pad` takes, less the leading axes that have none."""
    pairs = list(zip(before, after, strict=True))
    while len(pairs) > 1 and pairs[0] == (0, 0):
        pairs.pop(0)
    return [margin for pair in reversed(pairs) for margin in pair]


def convolution(g: GraphBuilder, op: Op) -> Any:
    w = Window.of(g, op, list(g.shape(op["W"])[2:]))
    x, padding = (op.x, w.before) if w.before == w.after else (w.pad(g, op.x), [0] * w.rank)
    options = (w.strides, padding, w.dilations, op["group"])
    return g.call(f"conv{w.rank}d", x, op["W"], op["B"], *options)


def transposed_convolution(g: GraphBuilder, op: Op) -> Any:
    w = Window.of(g, op, list(g.shape(op["W"])[2:]), transposed=True)
    name = f"conv_transpose{w.rank}d.{'default' if w.rank == 1 else 'input'}"
    call = partial(g.call, name, op.x, op["W"], op["B"], w.strides)
    extra = op["output_padding"] or [0] * w.rank
    if w.before == w.after and min(w.before) >= 0:
        return call(w.before, extra, op["group"], w.dilations)
    require(op["B"] is None or min(w.before + w.after) >= 0, "an output larger than its reach")
    crops = last_axis_first([-pad for pad in w.before], [-pad for pad in w.after])
    return g.call("pad", call([0] * w.rank, extra, op["group"], w.dilations), crops)


def max_pool(g: GraphBuilder, op: Op) -> Any:
    w = Window.of(g, op, op["kernel_shape"])
    x, padding = (op.x, w.before) if w.pools_natively else (w.pad(g, op.x, -inf), [0] * w.rank)
    options = (w.kernel, w.strides, padding, w.dilations, bool(op["ceil_mode"]))
    return g.call(f"max_pool{w.rank}d", x, *options)


def average_pool(g: GraphBuilder, op: Op) -> Any:
    w = Window.of(g, op, op["kernel_shape"])
    require(set(w.dilations) == {1}, "dilation")

    def pool(x: Ref, padding: list[int]) -> Any:
        flags = bool(op["ceil_mode"]), bool(op["count_include_pad"])
        return g.call(f"avg_pool{w.rank}d", x, w.kernel, w.strides, padding, *flags)

    if w.pools_natively:
        return pool(op.x, w.before)
    means = pool(w.pad(g, op.x), [0] * w.rank)
    if op["count_include_pad"]:
        return means
    real = g.full([1, 1, *g.sizes(op.x)[2:]], 1.0, torch.float32)
    return g.call("div.Tensor", means, pool(w.pad(g, real), [0] * w.rank))


RULES: dict[str, Rule] = {
    "Conv": convolution,
    "ConvTranspose": transposed_convolution,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
}
