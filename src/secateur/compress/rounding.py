"""The ways to fewer bits that a search may take, each as a `quantize` step."""

from secateur.compress.cuts.base import CutContext
from secateur.cost.macs import count_macs, count_params, node_macs
from secateur.model.module import Model
from secateur.quantize.folding import fold
from secateur.quantize.quantizer import sketch
from secateur.quantize.sizes import size_plans, spare_within
from secateur.spec.patterns import literal
from secateur.spec.quantization import Quantize
from secateur.spec.runtimes import Precision
from secateur.spec.trials import Rounding

_MIXED = 0.02  # a model with this share of its MACs on each side is also tried with one in float


def roundings(shared: CutContext) -> tuple[Rounding, ...]:
    """For speed the target's fast precision, and for a size as few bits as that takes."""
    step, meter, target = shared.step, shared.meter, shared.context.bench.target
    # Supplied readings are of float models, and say nothing of others.
    timed = meter.timed and not shared.context.readings
    if step.int8 and timed and target.runs_int8:
        mixed = _MIXED < _share_of_convolutions(shared.dense) < 1 - _MIXED
        found: dict[Rounding, bool] = {
            "int8": True,
            "int8 convolutions": mixed,
            "int8 but the sensitive layers": step.max_drop is not None,
        }
        return tuple(name for name, applies in found.items() if applies)
    if step.int8 and meter.most_bytes is not None:
        plan, *_ = size_plans(shared.dense, meter.most_bytes, target.precisions, target)
        if plan.precision:
            return (plan.precision,)
    on_gpu = target.device == "cuda" and "fp16" in target.precisions
    return ("fp16",) if step.int8 and timed and on_gpu else ()


def precision_of(rounding: str) -> Precision:
    return "fp16" if rounding == "fp16" else "int4" if rounding == "int4" else "int8"


def rounded_sketch(model: Model, rounding: Rounding, shared: CutContext) -> Model:
    """As fast and as large as the step's file, or less so where that spares layers."""
    target = shared.context.bench.target
    return sketch(model, precision_of(rounding), target, _excluded(model, rounding))


def rounding_step(model: Model, rounding: Rounding, shared: CutContext) -> Quantize:
    images, limit = calibration_images(shared), shared.meter.most_bytes
    spared = (
        spare_within(model, shared.context, limit, images) if rounding == "int4" and limit else ()
    )
    sparing = rounding == "int8 but the sensitive layers"
    return Quantize(
        precision=precision_of(rounding),
        images=images,
        exclude=tuple(map(literal, _excluded(model, rounding))),
        spare=tuple(map(literal, spared)),
        tolerance=(shared.step.max_drop or 0.0) / 2 if sparing else None,
    )


def calibration_images(shared: CutContext) -> int:
    return min(Quantize().images, max(32, shared.images // 3))


def rounding_macs(shared: CutContext) -> float:
    """About the work of quantising the input model."""
    dense = shared.dense
    return 3 * calibration_images(shared) * count_macs(dense) + 8000 * count_params(dense)


def _excluded(model: Model, rounding: Rounding) -> list[str]:
    if rounding != "int8 convolutions":
        return []
    return list(dict.fromkeys(layer.name for layer in fold(model)[1] if not layer.convolves))


def _share_of_convolutions(model: Model) -> float:
    macs = node_macs(model)
    convolving = (n for name, n in macs.items() if "conv" in model.graph.by_name[name].kind)
    return sum(convolving) / max(1, sum(macs.values()))
