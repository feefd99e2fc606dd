"""The smallest configuration of a class of `transformers` that has room for a cut model.

Each family names its sizes in its own way. So a field's meaning is found by trial: the class is
built without memory, with that field doubled, and the axes that double are the ones that it sets.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from secateur.architectures.catalog import limited_parameters

State = dict[str, Tensor]


def skeleton(kind: Any, config: Any) -> nn.Module:
    """The network, with shapes and no weights."""
    with limited_parameters(), torch.device("meta"):
        return kind(deepcopy(config))


def with_fewer_layers(kind: Any, config: Any, state: State) -> tuple[Any, State]:
    """Less the layers of which no tensor is left, and with the others numbered anew."""
    count = getattr(config, "num_hidden_layers", None)
    modules = skeleton(kind, config).named_modules()
    stacks = [
        path for path, each in modules if isinstance(each, nn.ModuleList) and len(each) == count
    ]
    if len(stacks) != 1:
        return config, state
    prefix = f"{stacks[0]}."
    inside = {k: k.removeprefix(prefix).partition(".") for k in state if k.startswith(prefix)}
    kept = sorted({int(place) for place, _, _ in inside.values()})
    renamed = {k: f"{prefix}{kept.index(int(n))}.{rest}" for k, (n, _, rest) in inside.items()}
    config = deepcopy(config)
    config.num_hidden_layers = len(kept)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[place] for place in kept]
    return config, {renamed.get(key, key): tensor for key, tensor in state.items()}


def with_least_widths(kind: Any, config: Any, state: State) -> Any:
    """Each width as small as the widest of the layers that share it."""
    config = deepcopy(config)
    heads = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    head_width = _head_width(config)
    # Some classes read a `head_dim`, which frees the heads from the width of the stream.
    borrowed = head_width is not None and not hasattr(config, "head_dim")
    if borrowed:
        config.head_dim = head_width
    fields = [name for name, value in config.to_dict().items() if type(value) is int and value > 1]
    sized, shapes = set(), _shapes(kind, config)
    for name in sorted(fields, key=lambda name: name != heads):  # whole heads go, not their parts
        if (least := _least(kind, config, name, shapes, state)) is not None:
            setattr(config, name, least)
            sized.add(name)
            if head_width and heads not in sized:
                setattr(config, heads, config.hidden_size // head_width)
            shapes = _shapes(kind, config)
    if borrowed and config.num_attention_heads * head_width == config.hidden_size:
        del config.head_dim
    return config


def _head_width(config: Any) -> int | None:
    width, heads = (getattr(config, name, None) for name in ("hidden_size", "num_attention_heads"))
    return width // heads if isinstance(width, int) and isinstance(heads, int) else None


def _least(
    kind: Any, config: Any, name: str, shapes: Mapping[str, torch.Size], state: State
) -> int | None:
    """The least value of a field that leaves room for every tensor. None if it sets no cut axis."""
    value = getattr(config, name)
    axes = [
        (key, axis, stock, cut)
        for key in shapes.keys() & state.keys()
        for axis, (stock, cut) in enumerate(zip(shapes[key], state[key].shape, strict=False))
    ]
    if not any(cut < stock and stock % value == 0 for _, _, stock, cut in axes):
        return None
    trial, doubled = deepcopy(config), dict(shapes)
    setattr(trial, name, 2 * value)
    with suppress(ValueError, AssertionError):  # a class may refuse, and then the field stays
        doubled |= _shapes(kind, trial)
    needs = (-(-cut * value // stock) for k, a, stock, cut in axes if doubled[k][a] == 2 * stock)
    return max(needs, default=None)


def _shapes(kind: Any, config: Any) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in skeleton(kind, config).state_dict().items()}
