"""Checking an exported form of a model against the model itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from secateur.model.comparison import difference, outputs
from secateur.model.inputs import trials
from secateur.model.module import Model
from secateur.spec.errors import ExportError, SecateurError


class Expectation:
    """A model's outputs on its trial inputs."""

    def __init__(self, model: Model) -> None:
        self.cases = [(inputs, outputs(model, inputs)) for inputs in trials(model.card)]

    def check(self, reloaded: Callable[..., Any], failure: str = "") -> None:
        for inputs, expected in self.cases:
            if problem := difference(expected, outputs(reloaded, inputs)):
                raise ExportError(failure or f"at a batch of {len(inputs[0])}, {problem}")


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
