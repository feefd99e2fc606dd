"""A model that carries a quantised form, and running its file wherever a model is expected."""

from typing import Any

import torch
from torch import Tensor

from secateur.model.graph import map_leaves
from secateur.model.module import Model
from secateur.model.quantization import Quantization
from secateur.runtimes.ort import can_run_on, deployed_file, load_onnx


def with_quantization(model: Model, quantization: Quantization | None) -> Model:
    """The same weights, not copied, and that form of them."""
    twin = Model(model.graph, model.tensors(), model.card, model.masks, model.origin)
    twin.quantization = quantization
    return twin


def as_delivered(model: Model) -> Model:
    """What is to be scored: the quantised file, where there is one."""
    return model if model.quantization is None else OnnxModel(model)


class OnnxModel(Model):
    """Has the model's sizes, and answers with the outputs of its deployed file."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.graph, model.tensors(), model.card)
        self.quantization = form = model.quantization
        # A CPU widens fp16 arithmetic, which would hide what a GPU's does.
        on_gpu = form and form.half_arithmetic and torch.cuda.is_available() and can_run_on("cuda")
        self._run = load_onnx(
            deployed_file(model),
            widened=bool(form and form.saturates),
            device="cuda" if on_gpu else "cpu",
        )

    def forward(self, /, *inputs: Tensor) -> Any:
        results = iter(self._run(*inputs))
        return map_leaves(
            lambda leaf: leaf and next(results).to(inputs[0].device), self.graph.output
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnnxModel":
        return self  # a session cannot be copied, and nothing can change it
