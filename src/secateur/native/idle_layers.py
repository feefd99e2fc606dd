"""Layers that no captured output needs, such as a head for training, but that read cut channels."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def fitting(layers: Mapping[str, nn.Module]) -> Iterator[list[str]]:
    """Narrow each to what it is given, when it is called. Gives the paths of those that were.

    A model does not record which channels of an activation stay, so they keep their first ones.
    """
    narrowed: list[str] = []

    def fit(path: str, layer: nn.Module, args: Any) -> None:
        if args and _narrow(layer, args[0].shape):
            narrowed.append(path)

    with ExitStack() as hooks:
        for path, layer in layers.items():
            if isinstance(layer, _KINDS):
                hooks.enter_context(layer.register_forward_pre_hook(partial(fit, path)))
        yield narrowed


_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_KINDS = nn.Linear, nn.LayerNorm, nn.modules.batchnorm._BatchNorm, *_CONVOLUTIONS


def _narrow(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    size: Any
    if isinstance(layer, nn.Linear):
        name, size, axis = "in_features", shape[-1], 1
    elif isinstance(layer, _CONVOLUTIONS):
        name, size, axis = "in_channels", shape[1], 1
    elif isinstance(layer, nn.LayerNorm):
        name, size, axis = "normalized_shape", (shape[-1],), 0
    else:
        name, size, axis = "num_features", shape[1], 0
    if size >= getattr(layer, name) or getattr(layer, "groups", 1) > 1:
        return False
    setattr(layer, name, size)
    for tensor in (*layer.parameters(False), *layer.buffers(False)):
        if tensor.ndim > axis:
            width = size if isinstance(size, int) else size[0]
            tensor.data = tensor.data.narrow(axis, 0, width).clone()
    return True
