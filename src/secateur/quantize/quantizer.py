"""The `quantize` step: calibrate, convert, and give back to float what int8 harms most."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from secateur.context import Context
from secateur.data.batch import Batch
from secateur.evaluation.inference import positions
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.quantize.int8 import OnnxModel, with_int8
from secateur.quantize.qdq import FloatGraph
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import select
from secateur.spec.quantization import Quantize, QuantizeResult
from secateur.tasks import task_of
from secateur.tasks.outputs import Outputs

_TRIAL_IMAGES, _TRIAL_PIXELS = (32, 512), 2**23
_BATCHES = 8  # of the trial images; the first one alone ranks the layers


def quantize(model: Model, step: Quantize, context: Context) -> tuple[Model, QuantizeResult]:
    quantizer = Quantizer(model, context, step.images)
    layers = quantizer.graph.layers
    floats = select(layers, step.exclude, "exclude")
    if len(floats) == len(layers):
        raise InvalidRequestError(
            "there is no convolution or linear left to quantize; narrow `exclude`"
        )
    quantized = quantizer.convert(floats)
    drop = quantizer.expected_drop(quantized)
    if step.tolerance is not None and drop > step.tolerance:
        quantized, floats, drop = quantizer.spare(floats, step.tolerance)
        context.reporter.warn(
            f"{len(floats)} of {len(layers)} layers stay in float, to keep the expected drop "
            f"within {step.tolerance:g}; raise `tolerance` for more speed"
        )
    assert quantized.int8
    return quantized, QuantizeResult(
        int8_layers=len(layers) - len(floats),
        float_layers=tuple(floats),
        expected_drop=drop,
        float_bytes=quantizer.graph.size,
        int8_bytes=len(quantized.int8),
    )


def sketch_int8(model: Model) -> Model:
    """As fast as the model's int8 file would be, with no calibration and so no use otherwise."""
    graph = FloatGraph(model, checked=False)
    return with_int8(
        model, graph.quantize(graph.layers, graph.calibrate([Batch(examples(model.card, 1))]))
    )


class Quantizer:
    """One calibration, for any choice of the layers that stay in float."""

    def __init__(self, model: Model, context: Context, images: int = Quantize().images) -> None:
        self.graph, self._model, self._context = FloatGraph(model), model, context
        self._task = task_of(model.card)
        self._ranges = self.graph.calibrate(self._calibration(images))

    def convert(self, floats: Collection[str] = ()) -> Model:
        layers = [layer for layer in self.graph.layers if layer not in floats]
        return with_int8(self._model, self.graph.quantize(layers, self._ranges))

    def expected_drop(self, quantized: Model) -> float:
        """The score that int8 would lose if the float model's outputs were the truth.

        That needs no labels, and holds on samples that the model has learnt by heart.
        """
        assert quantized.int8
        rounded = OnnxModel(self._model, quantized.int8)
        drops = [
            self._task.expected_drop(rounded(*b.inputs), wanted, b) for b, wanted in self._trial
        ]
        return float(torch.cat(drops).mean())

    def spare(self, floats: Sequence[str], tolerance: float) -> tuple[Model, list[str], float]:
        """The model with few enough layers in int8, those in float, and its expected drop."""
        ranked = self._by_sensitivity([name for name in self.graph.layers if name not in floats])
        count = 0
        while True:
            count = max(count + 1, count * 3 // 2)
            spared = [*floats, *ranked[:count]]
            drop = self.expected_drop(quantized := self.convert(spared))
            self._context.reporter.log(f"expected drop {drop:.4f} with {len(spared)} float layers")
            if drop <= tolerance or count >= len(ranked):
                return quantized, spared, drop

    def _by_sensitivity(self, layers: Sequence[str]) -> list[str]:
        """By the error that each causes when it alone is in int8, the worst first."""
        (batch, wanted), errors = self._trial[0], {}
        span = Span(self._context.reporter, "ranking layers", 0.4, 0.9)
        for layer in layers:
            rounded = OnnxModel(self._model, self.graph.quantize([layer], self._ranges))
            errors[layer] = float(
                Outputs(self._model.card)
                .expected_drop(rounded(*batch.inputs), wanted, batch)
                .mean()
            )
            span.report(len(errors) / len(layers))
        return sorted(layers, key=errors.__getitem__, reverse=True)

    def _calibration(self, count: int) -> Iterator[Batch]:
        split = self._context.data.train.subset(count, self._context.seed)
        span = Span(self._context.reporter, "calibrating", 0, 0.3)
        for done, batch in enumerate(split.batches(8)):
            span.report(8 * done / len(split))
            yield batch

    @cached_property
    def _trial(self) -> list[tuple[Batch, Any]]:
        """Batches of augmented training images, with the float model's outputs."""
        least, most = _TRIAL_IMAGES
        count = max(least, min(most, _TRIAL_PIXELS // positions(self._model.card)))
        seed = self._context.seed + 1
        split = self._context.data.train.subset(count, seed)
        exact = OnnxModel(self._model, self.graph.quantize([], {}))
        batches = split.batches(-(-len(split) // _BATCHES), seed=seed, augment=True)
        return [(batch, exact(*batch.inputs)) for batch in batches]
