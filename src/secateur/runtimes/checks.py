"""Checking an exported form of a model against the model itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from secateur.model.comparison import difference, outputs
from secateur.model.inputs import Inputs, trials
from secateur.model.module import Model
from secateur.spec.errors import ExportError, SecateurError

_RETRIES = 6


class Expectation:
    """A model's outputs on its trial inputs."""

    def __init__(self, model: Model) -> None:
        self.cases = [(inputs, outputs(model, inputs)) for inputs in trials(model.card)]
        self._model = model
        self._chooses = any(node.kind == "topk" for node in model.graph.nodes)

    def check(self, reloaded: Callable[..., Any], failure: str = "") -> None:
        for inputs, expected in self.cases:
            problem = difference(expected, outputs(reloaded, inputs))
            if problem and not (self._chooses and self._holds_nearby(reloaded, inputs)):
                raise ExportError(failure or f"at a batch of {len(inputs[0])}, {problem}")

    def _holds_nearby(self, reloaded: Callable[..., Any], inputs: Inputs) -> bool:
        """Rounding can settle a near tie either way, but not on every input. A fault does."""
        for shift in range(1, 1 + _RETRIES):
            moved = tuple(x.roll(shift, -1) if x.is_floating_point() else x for x in inputs)
            if not difference(outputs(self._model, moved), outputs(reloaded, moved)):
                return True
        return False


def for_inference(model: Model) -> Model:
    """The model in eval mode, contiguous and on the CPU: itself, or else a copy."""
    if not any(module.training for module in model.modules()) and all(
        tensor.is_cpu and tensor.is_contiguous() for tensor in model.tensors().values()
    ):
        return model
    copy = deepcopy(model).cpu().eval()
    for tensor in (*copy.parameters(), *copy.buffers()):
        tensor.data = tensor.data.contiguous()
    return copy


@contextmanager
def exporting(name: str) -> Iterator[None]:
    """Turn any failure but the disk's into an `ExportError` about the named file."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # exporters and runtimes raise every kind of error
        raise ExportError(f"{name} was not written: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """The first line of the innermost error, which is the one that names the operator."""
    while error.__cause__ and not isinstance(error, SecateurError):
        error = error.__cause__
    text = str(error).strip()
    return text if isinstance(error, SecateurError) else text.partition("\n")[0][:300].rstrip(".")
