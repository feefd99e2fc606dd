"""Meeting a limit on the deployed file's bytes, with fewer bits and fewer parameters."""

from collections.abc import Iterable
from dataclasses import dataclass

from secateur.context import Context
from secateur.cost.macs import count_params
from secateur.model.module import Model
from secateur.quantize.int8 import with_quantization
from secateur.quantize.quantizer import Quantizer, sketch
from secateur.runtimes.ort import deployed_file
from secateur.spec.errors import BudgetError
from secateur.spec.quantization import Quantize
from secateur.spec.runtimes import Precision
from secateur.spec.speed import Target

_BITS: dict[Precision | None, float] = {None: 32, "fp16": 16, "int8": 8, "int4": 4.25}
"""For each weight, with its share of the scales. The most comes first."""
_SLACK = 512  # bytes by which a sketch may fall short, and a card may yet grow


@dataclass(frozen=True)
class SizePlan:
    precision: Precision | None
    params: float
    """The share of the parameters that may remain. 1 where precision alone is enough."""


def file_size(model: Model) -> int:
    """The bytes of the file that is deployed."""
    return len(deployed_file(model, checked=model.quantization is not None))


def size_limit(model: Model, size: float | None, size_mb: float | None) -> int | None:
    """A budget's `size` and `size_mb` as bytes, for a step whose input is `model`."""
    limits = [] if size_mb is None else [size_mb * 1e6]
    limits += [] if size is None else [size * file_size(with_quantization(model, None))]
    return int(min(limits)) if limits else None


def sketch_size(model: Model, precision: Precision | None, target: Target) -> int:
    """The bytes that the model would take at a precision. It needs no data."""
    return file_size(sketch(model, precision, target) if precision else model) + _SLACK


def size_plans(
    model: Model, limit: int, precisions: Iterable[Precision], target: Target
) -> list[SizePlan]:
    """The ways to the limit, with the one that cuts least first.

    Halving the bits harms less than halving the parameters, so the first is the one to try first.
    """
    plans: list[SizePlan] = []
    allowed, params = {None, *precisions}, max(1, count_params(model))
    for precision in (each for each in _BITS if each in allowed):
        if (excess := sketch_size(model, precision, target) - limit) <= 0:
            return [SizePlan(precision, 1.0), *reversed(plans)]
        if (share := 1 - 8 * excess / _BITS[precision] / params) > 0:
            plans.append(SizePlan(precision, share))
    if not plans:
        raise BudgetError(
            f"budget: {limit / 1e6:.3g} MB is less than the file's graph and biases take; with "
            f"no cut it has {(limit + excess) / 1e6:.3g} MB in {precision or 'float'}"
        )
    return plans[::-1]


def spare_within(
    model: Model, context: Context, limit: int, images: int = Quantize().images
) -> list[str]:
    """The layers of an int4 model that gain most from 8 bits, as far as the limit has room."""
    room = float(limit - sketch_size(model, "int4", context.bench.target))
    if room <= 0:
        return []
    quantizer, spared = Quantizer(model, context, images, "int4"), []
    costs = quantizer.scheme.gains()
    for name in quantizer.harms:
        if name not in quantizer.always_spared and costs[name] <= room:
            spared.append(name)
            room -= costs[name]
    return spared
