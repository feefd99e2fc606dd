"""The sizes that a configuration of `transformers` can state, and the least that fit a cut model.

Each family names its sizes in its own way. So a field's meaning is found by trial: the class is
built without memory, with that field doubled, and the axes that double are the ones that it sets.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from secateur.architectures.catalog import limited_parameters

State = dict[str, Tensor]
Shapes = Mapping[str, torch.Size]


@dataclass(frozen=True)
class SizeField:
    """A whole number in a config, perhaps one of a list."""

    name: str
    place: int | None = None

    def read(self, config: Any) -> int:
        value = getattr(config, self.name)
        return int(value if self.place is None else value[self.place])

    def changed(self, config: Any, size: int) -> Any:
        config, value = deepcopy(config), getattr(config, self.name)
        if self.place is not None:
            value = [*value[: self.place], size, *value[self.place + 1 :]]
        setattr(config, self.name, size if self.place is None else value)
        return config


def skeleton(kind: Any, config: Any) -> nn.Module:
    """The network, with shapes and no weights."""
    with limited_parameters(), torch.device("meta"):
        return kind(deepcopy(config))


def shapes_of(kind: Any, config: Any) -> Shapes:
    return {key: tensor.shape for key, tensor in skeleton(kind, config).state_dict().items()}


def stacks(kind: Any, config: Any) -> dict[SizeField, str]:
    """For each field that counts layers, the path of the module that holds them."""
    names = ["depths"] if hasattr(config, "depths") else [_own_name(config, "num_hidden_layers")]
    paths, found = dict(skeleton(kind, config).named_modules()).keys(), {}
    for field in (field for field in _fields(config) if field.name in names):
        fewer = skeleton(kind, field.changed(config, field.read(config) - 1))
        gone = paths - dict(fewer.named_modules()).keys()
        if len(parents := {path.rpartition(".")[0] for path in gone} - gone) == 1:
            found[field] = parents.pop()
    return found


def with_fewer_layers(kind: Any, config: Any, state: State) -> tuple[Any, State]:
    """Less the layers of which no tensor is left, and with the others numbered anew."""
    for field, stack in stacks(kind, config).items():
        prefix = f"{stack}."
        inside = {k: k.removeprefix(prefix).partition(".") for k in state if k.startswith(prefix)}
        kept = sorted({int(place) for place, _, _ in inside.values()})
        renamed = {k: f"{prefix}{kept.index(int(n))}.{rest}" for k, (n, _, rest) in inside.items()}
        config = field.changed(config, len(kept))
        if field.place is None and (kinds := getattr(config, "layer_types", None)):
            config.layer_types = [kinds[place] for place in kept]
        if field.place is None and (stages := getattr(config, "stage_names", None)):
            config.stage_names = stages[: 1 + len(kept)]  # a backbone's: the stem, and each layer
            config.set_output_features_output_indices(None, None)
        state = {renamed.get(key, key): tensor for key, tensor in state.items()}
    return config, state


def width_axes(kind: Any, config: Any) -> Iterator[set[tuple[str, int]]]:
    """For each field that sets a width, the tensors' axes that grow with it."""
    config = _with_head_dim(config)
    shapes = shapes_of(kind, config)
    for field in _fields(config):
        if axes := _growing_with(kind, config, field, shapes):
            yield axes


def with_least_widths(kind: Any, config: Any, state: State) -> Any:
    """Each width as small as the widest of the layers that share it."""
    heads, head_width = _own_name(config, "num_attention_heads"), _head_width(config)
    least = full = _with_head_dim(config)
    shapes, settled = shapes_of(kind, full), set[tuple[str, int]]()
    sizes = {
        (key, axis): pair
        for key in shapes.keys() & state.keys()
        for axis, pair in enumerate(zip(shapes[key], state[key].shape, strict=False))
    }
    has_own_heads = False
    for field in sorted(_fields(full), key=lambda f: f.name != heads):  # whole heads go first
        value = field.read(full)
        if not any(cut < stock and stock % value == 0 for stock, cut in sizes.values()):
            continue
        if axes := (_growing_with(kind, full, field, shapes) & sizes.keys()) - settled:
            needs = (-(-cut * value // stock) for stock, cut in map(sizes.__getitem__, axes))
            least, settled = field.changed(least, max(needs)), settled | axes
            has_own_heads |= field.name == heads
    if head_width and not has_own_heads:
        setattr(least, heads, least.hidden_size // head_width)
    if head_width and not hasattr(config, "head_dim") and _head_width(least) == head_width:
        del least.head_dim
    return least


def _fields(config: Any) -> Iterator[SizeField]:
    for name, value in config.to_dict().items():
        for place, size in enumerate(value) if isinstance(value, list | tuple) else [(None, value)]:
            if type(size) is int and size > 1:
                yield SizeField(name, place)


def _own_name(config: Any, name: str) -> str:
    return str(config.attribute_map.get(name, name))


def _with_head_dim(config: Any) -> Any:
    """Some classes read a `head_dim`, which frees the heads from the width of the stream."""
    config = deepcopy(config)
    if not hasattr(config, "head_dim") and (width := _head_width(config)):
        config.head_dim = width
    return config


def _head_width(config: Any) -> int | None:
    width, heads = (getattr(config, name, None) for name in ("hidden_size", "num_attention_heads"))
    whole = isinstance(width, int) and isinstance(heads, int) and width % heads == 0
    return config.hidden_size // config.num_attention_heads if whole else None


def _growing_with(kind: Any, config: Any, field: SizeField, shapes: Shapes) -> set[tuple[str, int]]:
    doubled = dict(shapes)
    with suppress(Exception):  # a class may refuse in any way, and then the field sets no width
        doubled |= shapes_of(kind, field.changed(config, 2 * field.read(config)))
    return {
        (key, axis)
        for key, shape in shapes.items()
        for axis, (size, grown) in enumerate(zip(shape, doubled[key], strict=False))
        if grown == 2 * size
    }
