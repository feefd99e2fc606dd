"""The `quantize` step: calibrate, convert, and spare the layers that rounding harms most."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from secateur.context import Context
from secateur.cost.macs import count_macs, node_macs
from secateur.data.batch import Batch
from secateur.evaluation.inference import Predictor, positions
from secateur.model.module import Model
from secateur.quantize.int8 import as_delivered, with_quantization
from secateur.quantize.schemes import SCHEMES, CalibrationSet, Int4
from secateur.quantize.training import train_quantized
from secateur.runtimes.checks import for_inference
from secateur.runtimes.ort import deployed_file, onnx_file, quantized_file
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import literal, select
from secateur.spec.quantization import Quantize, QuantizeResult
from secateur.spec.runtimes import Precision
from secateur.spec.speed import Target
from secateur.tasks import task_of
from secateur.train.steps import settled

_TRIAL_IMAGES, _TRIAL_PIXELS = (32, 512), 2**22
_BATCHES = 8  # of the trial images
_MARGIN = 0.8  # aim at this share of the tolerance, since harms are only estimates


def quantize(model: Model, step: Quantize, context: Context) -> tuple[Model, QuantizeResult]:
    model = with_quantization(model, None)
    if model.card.weights != "random":  # now, since the file that is exported here holds the card
        model.card = model.card.model_copy(update={"weights": "derived"})
    names = dict.fromkeys(model.layer_of(node) for node in model.graph.nodes)
    exclude = select(names | model.layers(), step.exclude, "exclude")
    float_bytes = len(onnx_file(model, checked=False))
    quantizer = Quantizer(model, context, step.images, step.precision, exclude)
    if not quantizer.layers and step.precision != "fp16":
        raise InvalidRequestError(
            "there is no convolution or linear left to quantize; narrow `exclude`"
        )
    asked = {*select(names | model.layers(), step.spare, "spare"), *quantizer.always_spared}
    quantized = quantizer.convert(spared := [name for name in quantizer.layers if name in asked])
    guarded = context.feed is not None and context.feed.trainable and step.tolerance is not None
    drop = quantizer.expected_drop(quantized) if guarded else None
    if drop is not None and step.tolerance is not None and drop > step.tolerance:
        quantized, spared, drop = quantizer.spare(spared, step.tolerance)
        context.reporter.warn(_of_sparing(step, len(spared), len(quantizer.layers), drop))
    training = None
    if step.during:
        later = replace(context, reporter=Span(context.reporter, start=0.8, end=1))
        quantized, training = train_quantized(quantized, step.during, later)
        drop = quantizer.expected_drop(quantized) if guarded else None
    form, wider = quantized.quantization, spared if step.precision == "int4" else []
    assert form is not None
    rounded = [x for x in quantizer.scheme.layers if x.name not in spared or x.name in wider]
    macs, size = node_macs(quantizer.scheme.model), len(deployed_file(quantized))
    floats = {*quantizer.scheme.all_names} - {layer.name for layer in rounded}
    chosen = [literal(name) for name in spared if name not in quantizer.always_spared]
    return quantized, QuantizeResult(
        precision=step.precision,
        layers=len({layer.name for layer in rounded}),
        int8_layers=len(quantizer.layers) - len(spared) if step.precision == "int8" else len(wider),
        float_layers=tuple(name for name in quantizer.scheme.all_names if name in floats),
        macs_share=sum(macs.get(layer.node, 0) for layer in rounded) / max(1, count_macs(model)),
        expected_drop=drop,
        float_bytes=float_bytes,
        int8_bytes=size,
        saturates=form.saturates,
        training=training,
        plan=(step.plain(spare=chosen, during=settled(step.during, training)),),
    )


def _of_sparing(step: Quantize, spared: int, layers: int, drop: float) -> str:
    assert step.tolerance is not None
    if drop > step.tolerance:
        return (
            f"the expected drop is {drop:.3g}, and no choice of layers brings it within "
            f"{step.tolerance:g}; check the score, and `exclude` layers or use more bits"
        )
    state = "have 8 bits" if step.precision == "int4" else "stay in float"
    gain = "more speed" if step.precision == "int8" else "a smaller file"
    return (
        f"{spared} of {layers} layers {state}, to keep the expected drop within "
        f"{step.tolerance:g}; raise `tolerance` for {gain}"
    )


def sketch(
    model: Model, precision: Precision, target: Target | None = None, exclude: Collection[str] = ()
) -> Model:
    """As fast and as large as its quantised file would be. Uncalibrated, it has no other use."""
    scheme = SCHEMES[precision](model := for_inference(model), target or Target(), None, exclude)
    form = scheme.quantization(scheme.small if isinstance(scheme, Int4) else ())
    quantized_file(twin := with_quantization(model, form), checked=False)
    return twin


class Quantizer:
    """One calibration, for any choice of the layers to spare.

    A spared layer stays float, or under int4 has 8 bits. One in `exclude` always stays float.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        images: int = Quantize().images,
        precision: Precision = "int8",
        exclude: Collection[str] = (),
    ) -> None:
        self._model, self._context = for_inference(model), context
        samples = CalibrationSet(context, images)
        self.scheme = SCHEMES[precision](self._model, context.bench.target, samples, exclude)
        self.layers = list(dict.fromkeys(layer.name for layer in self.scheme.layers))
        self.always_spared = self.scheme.small if isinstance(self.scheme, Int4) else []

    def convert(self, floats: Collection[str] = ()) -> Model:
        """The model with its quantised form. The file is exported when it is first needed."""
        spared = {*floats, *self.always_spared}
        return with_quantization(self._model, self.scheme.quantization(spared))

    def expected_drop(self, quantized: Model) -> float:
        """The score that the file would lose if the float model's outputs were the truth.

        That needs no labels, and holds on samples that the model has learnt by heart.
        """
        rounded, task, drops = as_delivered(quantized), task_of(self._model.card), []
        for batch, wanted in self._trial:
            self._context.reporter.progress("checking", 0.7)
            drops.append(task.expected_drop(rounded(*batch.inputs), wanted, batch))
        return float(torch.cat(drops).mean())

    @cached_property
    def harms(self) -> dict[str, float]:
        """Each layer's, with the most harm for what it saves first."""
        harms, gains = self.scheme.harms(), self.scheme.gains()
        return dict(sorted(harms.items(), key=lambda pair: -pair[1] / gains[pair[0]]))

    def spare(self, floats: Sequence[str], tolerance: float) -> tuple[Model, list[str], float]:
        """The model with enough layers spared, those layers, and its expected drop."""
        ranked = [name for name in self.harms if name not in floats]
        # The harm that is left after sparing the first n.
        left = [*accumulate((self.harms[name] for name in reversed(ranked)), initial=0.0)][::-1]
        count, aim = 0, left[0] / 2
        while True:
            enough = next((n for n, harm in enumerate(left) if harm <= aim), 0)
            count = min(len(ranked), max(count + 1, count * 5 // 4, enough))
            spared = [*floats, *ranked[:count]]
            drop = self.expected_drop(quantized := self.convert(spared))
            self._context.reporter.log(f"expected drop {drop:.4f} with {len(spared)} layers spared")
            if drop <= tolerance or count == len(ranked):
                return quantized, spared, drop
            aim = left[count] * max(_MARGIN * tolerance / drop, 0.1)

    @cached_property
    def _trial(self) -> list[tuple[Batch, Any]]:
        """Batches of augmented training samples, with the float model's outputs."""
        least, most = _TRIAL_IMAGES
        count = max(least, min(most, _TRIAL_PIXELS // positions(self._model.card)))
        seed = self._context.seed + 1
        split = self._context.data.train.subset(count, seed)
        exact = Predictor(self._model, torch.device("cpu"))
        batches = split.batches(-(-len(split) // _BATCHES), seed=seed, augment=True)
        return [(batch, exact(batch)) for batch in batches]
