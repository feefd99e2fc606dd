"""Fewer bits, behind the interface of a cut."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy

from secateur.compress.cuts.base import Cut, Effort
from secateur.cost.macs import count_macs, count_params
from secateur.model.module import Model
from secateur.quantize.quantizer import Quantizer
from secateur.quantize.sizes import quantize_within
from secateur.spec.errors import BudgetError
from secateur.spec.quantization import Quantize

_FEWEST_INT8_IMAGES = 32


class Quantization(Cut):
    """Not a cut, but it trades divergence for time and size as they do."""

    recipe = "quantize"

    @property
    def levels(self) -> Sequence[float]:
        return [0.5]

    def sketch(self, level: float) -> Model:
        return self.setting.quantized_sketch(self.model)

    def build(self, level: float) -> Model:
        setting, model = self.setting, deepcopy(self.model)
        # The probe is sized to the time, so a hurried search calibrates on fewer samples too.
        images = min(Quantize().images, max(_FEWEST_INT8_IMAGES, len(setting.probe.split) // 2))
        if setting.precision == "int4" and setting.meter.most_bytes:
            with suppress(BudgetError):  # a trial may well be too large
                limit = setting.meter.most_bytes
                return quantize_within(model, setting.context, limit, "int4", images)
        quantizer = Quantizer(model, setting.context, images, setting.precision)
        return quantizer.convert(setting.float_layers)

    def describe(self, level: float) -> str:
        spared = len(self.setting.float_layers)
        return f"the layers are in {self.setting.precision}" + f", all but {spared}" * bool(spared)

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        return 200 * count_macs(model) + 8000 * count_params(model)
