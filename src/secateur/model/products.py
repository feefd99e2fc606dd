"""Large products of float32 matrices, by the faster of torch's two libraries for a CPU.

torch gives them to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and at the
same precision is twice as fast on a Zen 5.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from secateur.host import cpu_info

_LEAST_ROWS, _LEAST_WIDTH = 128, 384  # smaller products do not repay the copy into its layout
# oneDNN keeps 0.7 MB for each of the last thousand shapes. Round widths are few, and cut ones many.
_ROUND = 64
_CHUNK = 2048  # rows whose products are summed at once, which bounds that copy
_PANEL = 192  # the fewest columns of a Gram matrix that are computed at once


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`."""
    if not _repays(x, weight):
        return functional.linear(x, weight, bias)
    y = _OneDnnLinear.apply(x.flatten(0, -2), weight)
    return (y if bias is None else y.add_(bias)).unflatten(0, x.shape[:-1])


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices or for batches of them. A transposed `left` is copied."""
    if right.ndim == left.ndim == 3 and len(right) == 1:
        right = right[0]
    whole = left.shape[-1] // _ROUND * _ROUND
    if not _repays(left, right.mT[..., :whole]):
        return left @ right
    cuts = [at for at in (*range(_CHUNK, whole, _CHUNK), whole) if at < left.shape[-1]]
    parts = map(linear, left.tensor_split(cuts, -1), right.mT.tensor_split(cuts, -1))
    return reduce(Tensor.add_, parts)


def gram(x: Tensor, into: Tensor | None = None) -> Tensor:
    """The lower triangle of xᵀx for each group, which takes half the work and is all we read.

    `x` is (rows, columns), or (groups, rows, columns).
    """
    count = x.shape[-1]
    into = x.new_zeros(*x.shape[:-2], count, count) if into is None else into
    panel = max(_PANEL, -(-count // 8))
    for start in range(0, count, panel):
        stop = start + panel
        into[..., start:stop, :stop] += product(x[..., start:stop].mT, x[..., :stop])
    return into


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        of_x, of_weight = context.needs_input_grad
        context.save_for_backward(x if of_weight else None, weight if of_x else None)
        # A matrix with gaps would get oneDNN's reference kernel, which is a hundred times slower.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return y

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        return (
            None if weight is None else product(pull, weight),
            None if x is None else product(pull.T, x),
        )


def cpu_has_bfloat16() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def quick_linears() -> AbstractContextManager[Any]:
    """Have `nn.Linear` compute by `linear`. Never for a timing, since a user's torch would not."""
    return _QuickLinears() if _mkl_holds_back() else nullcontext()


class _QuickLinears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layers_call = func is functional.linear and not kwargs
        return linear(*args) if is_layers_call else func(*args, **kwargs or {})


def _repays(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if not (x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.ndim == 2):
        return False
    suits = all(width >= _LEAST_WIDTH and width % _ROUND == 0 for width in weight.shape)
    return suits and x.shape[:-1].numel() >= _LEAST_ROWS and _mkl_holds_back()


@cache
def _mkl_holds_back() -> bool:
    backends: Any = torch.backends
    both = backends.mkl.is_available() and backends.mkldnn.is_available()
    wide = backends.cpu.get_cpu_capability() == "AVX512"
    return bool(both and wide and cpu_info("vendor_id") == "AuthenticAMD")
