"""What some ATen operators need to run as captured, in any memory format and with gradients."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from secateur.model import operators
from secateur.model.products import linear

# These reject channels-last images: a 3D pool, for one, takes a batch of them for one volume.
_CONTIGUOUS_ONLY = re.compile(r"\w*pool3d\w*\.\w+|view_as_complex\.default|view\.dtype")
_OVER_SEQUENCES = re.compile(r"(lstm|gru|rnn_tanh|rnn_relu)\.input")
_DROPOUT_AND_TRAIN = slice(5, 7)  # among the arguments of those
_VECTOR_WIDTH = 16  # floats, in AVX-512


def kernel(op: str) -> Callable[..., Any]:
    """The function that runs an allowed operator."""
    operator = operators.resolve(op)
    if _CONTIGUOUS_ONLY.fullmatch(op):
        return lambda x, *args, **kwargs: operator(x.contiguous(), *args, **kwargs)
    if op == "conv2d.default":
        return _convolve
    if op == "linear.default":
        return linear
    return partial(_recur, operator) if _OVER_SEQUENCES.fullmatch(op) else operator


def call_layer(layer: nn.Module, x: Tensor) -> Any:
    """`layer(x)`, with the care that `kernel` takes of the same operator."""
    if isinstance(layer, nn.Conv2d) and _corrupts_memory(x, layer.weight, layer.stride):
        with _SafeConvolutions():
            return layer(x)
    return layer(x)


def _corrupts_memory(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """oneDNN's backward pass of a strided 1x1 convolution does, on few channels that come last.

    Pruned shortcuts are such layers. A 1x1 weight's own layout can select that kernel too.
    """
    return (
        max(stride) > 1
        and x.is_cpu
        and weight.shape[2:] == (1, 1)
        and weight.shape[1] < _VECTOR_WIDTH
        and torch.is_grad_enabled()
        and not torch.compiler.is_exporting()
    )


def _convolve(
    x: Tensor, weight: Tensor, bias: Any, stride: Sequence[int], padding: Any, *rest: Any
) -> Tensor:
    if _corrupts_memory(x, weight, stride):  # so the stride is taken first, which is the same
        x = functional.pad(x, [padding[-1]] * 2 + [padding[0]] * 2) if any(padding) else x
        x, stride, padding = x[..., :: stride[0], :: stride[-1]], [1, 1], [0, 0]
    return torch.ops.aten.conv2d.default(x, weight, bias, stride, padding, *rest)


class _SafeConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layers_call = func is functional.conv2d and len(args) == 7
        return _convolve(*args) if is_layers_call else func(*args, **kwargs or {})


def _recur(operator: Callable[..., Any], *given: Any) -> Any:
    """cuDNN keeps what a backward pass needs only in training mode."""
    args = list(given)
    if args[0].is_cuda and torch.is_grad_enabled():
        args[_DROPOUT_AND_TRAIN] = 0.0, True
    return operator(*args)


def saving_copies() -> AbstractContextManager[Any]:
    """Have autograd save copies, so that a later write in place leaves the gradients right."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def writable(result: Any) -> Any:
    """An operator's result in a form that may be written into through a view.

    A new tensor becomes contiguous, since a reshape of a channels-last one is a copy, and a write
    to that would be lost. The pieces of a split become separate views, as autograd demands.
    """
    if isinstance(result, list):
        return [_sole_view(piece) if piece.requires_grad else piece for piece in result]
    is_new = isinstance(result, Tensor) and result.ndim == 4 and not result._is_view()
    return result.contiguous() if is_new else result


def _sole_view(piece: Tensor) -> Tensor:
    if piece._base is None:
        return piece
    return piece._base.as_strided(piece.shape, piece.stride(), piece.storage_offset())
