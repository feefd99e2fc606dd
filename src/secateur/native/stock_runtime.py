"""`transformers` as a runtime: the model in its stock class, timed in torch."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from secateur.channels.analysis import Channels, analyse
from secateur.channels.cutting import cut
from secateur.channels.sampler import leaving
from secateur.channels.scope import Bounds
from secateur.loading.huggingface import calling_transformers
from secateur.loading.huggingface.networks import Blueprint
from secateur.model.module import Model
from secateur.native.calling import as_function, without_pooling
from secateur.native.hub_settings import write_settings
from secateur.native.stock_config import shapes_of, stacks, width_axes, with_fewer_layers
from secateur.native.stock_network import StockNetwork, stock_network, stock_state
from secateur.runtimes.base import SharedWidth
from secateur.runtimes.checks import Expectation, for_inference
from secateur.runtimes.pytorch import TorchRuntime
from secateur.spec.errors import ExportError, InvalidRequestError


class TransformersRuntime(TorchRuntime):
    """What its config cannot state is padded with zeros, and timed so."""

    @property
    def version(self) -> str:
        return version("transformers")

    def compile(self, model: Model, *, checked: bool) -> Callable[..., Any]:
        """Always checked, since only that shows whether the class can take these sizes."""
        encoder = without_pooling(for_inference(model))
        return as_function(_in_stock_class(encoder).network.to(self.target.device), encoder)

    def shared_widths(self, model: Model) -> list[SharedWidth]:
        return _shared_widths(model)

    def whole_layers(self, model: Model) -> list[str]:
        with calling_transformers():
            return [*_spare_layers(model, _blueprint(model))]


def _blueprint(model: Model) -> Blueprint:
    if model.card.pretrained is None:
        raise InvalidRequestError(
            "target.runtime: transformers loads only its own models; load the source by hf:NAME "
            'or from its folder, or write "runtime": "torch" and use apply_to(net)'
        )
    with TemporaryDirectory() as folder:
        return write_settings(model, Path(folder))[0]


def _in_stock_class(encoder: Model) -> StockNetwork:
    with calling_transformers():
        blueprint = _blueprint(encoder)
        return stock_network(encoder, blueprint.kind, blueprint.config, Expectation(encoder))


def _shared_widths(model: Model) -> list[SharedWidth]:
    """Those fields of the config with which a trial cut needs no padding."""
    channels, found = analyse(model), list[SharedWidth]()
    with calling_transformers():
        blueprint, state = _blueprint(model), stock_state(model)
        config, renumbered = with_fewer_layers(blueprint.kind, blueprint.config, state)
        fields = [*width_axes(blueprint.kind, config)]
    names = dict(zip(renumbered, state, strict=True))
    padding = cache(partial(_padding, model))
    for axes in fields:
        width = frozenset((names[k], axis) for k, axis in axes if names.get(k) in channels.stored)
        is_new = width and all(width.isdisjoint(other) for other in found)
        if is_new and _can_narrow(channels, width, padding):
            found.append(width)
    return found


def _can_narrow(channels: Channels, width: SharedWidth, uncut_padding: Callable[[], int]) -> bool:
    bounds = Bounds.of(channels, shared=[width])
    if np.array_equal(bounds.floor, bounds.full):
        return False
    (move,) = bounds.ties or ()
    half = (bounds.full - bounds.floor).max() // move.max() // 2 + 1  # moves
    try:
        narrow = cut(channels, leaving(channels, bounds.full - half * move))
        return _padding(narrow) <= uncut_padding()
    except (ExportError, RuntimeError):
        return False


def _padding(model: Model) -> int:
    return _in_stock_class(without_pooling(model)).padding


def _spare_layers(model: Model, blueprint: Blueprint) -> Iterator[str]:
    """A layer can go if the others of its stack still fit their places once they move up."""
    state, whole = stock_state(model), shapes_of(blueprint.kind, blueprint.config)
    for stack in stacks(blueprint.kind, blueprint.config).values():
        inside = (key.removeprefix(f"{stack}.") for key in state if key.startswith(f"{stack}."))
        places = dict.fromkeys(key.partition(".")[0] for key in inside)
        layouts = [
            {k.removeprefix(prefix): shape for k, shape in whole.items() if k.startswith(prefix)}
            for prefix in (f"{stack}.{place}." for place in places)
        ]
        for place, layout in zip(places, layouts, strict=True):
            if layout == layouts[-1] and len(places) > 1:
                yield f"{stack}.{place}"
