"""A limit on the file's size, for the steps that can only take parameters away."""

from math import inf

from secateur.cost.macs import count_params
from secateur.model.module import Model
from secateur.runtimes.ort import onnx_file
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget

_BYTES_PER_LAYER = 512  # room for the nodes that factors add


def size_as_params(model: Model, budget: Budget, *, adds_layers: bool = False) -> Budget:
    """The same budget with a limit on parameters in place of any on the float file's size."""
    if not budget.limits_size:
        return budget
    size = len(onnx_file(model, checked=False))
    limit = min((budget.size or inf) * size, (budget.size_mb or inf) * 1e6)
    growth = adds_layers * _BYTES_PER_LAYER * len(model.layers()) if limit < size else 0
    share = 1 - (size + growth - limit) / (4 * max(1, count_params(model)))
    if share <= 0:
        raise BudgetError(
            f"budget: {limit / 1e6:.3g} MB is out of reach in float, where the file has "
            f"{size / 1e6:.3g} MB; ask for more, or use `compress`, which can quantize too"
        )
    params = min(share, budget.params or 1.0)
    return budget.model_copy(update={"params": params, "size": None, "size_mb": None})
