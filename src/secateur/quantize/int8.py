"""A model that carries an int8 file, and running that file wherever a model is expected."""

from typing import Any

from torch import Tensor

from secateur.model.graph import map_leaves
from secateur.model.module import Model
from secateur.runtimes.ort import load_onnx


def with_int8(model: Model, file: bytes) -> Model:
    """The same weights, not copied, and the file."""
    twin = Model(model.graph, model.tensors(), model.card, model.masks, model.origin)
    twin.int8 = file
    return twin


def as_delivered(model: Model) -> Model:
    """What is to be scored: the int8 file, where there is one."""
    return model if model.int8 is None else OnnxModel(model, model.int8)


class OnnxModel(Model):
    """Has the model's sizes, and answers with an ONNX file's outputs."""

    def __init__(self, model: Model, file: bytes) -> None:
        super().__init__(model.graph, model.tensors(), model.card)
        self._run = load_onnx(file)

    def forward(self, /, *inputs: Tensor) -> Any:
        results = iter(self._run(*inputs))
        return map_leaves(
            lambda leaf: leaf and next(results).to(inputs[0].device), self.graph.output
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnnxModel":
        return self  # a session cannot be copied, and nothing can change it
