"""A cut model in a class of `transformers` as it is, with zeros where its config has no words."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secateur.channels.analysis import FIXED, Channels, analyse
from secateur.formats.weights import listing
from secateur.model.editing import was_added
from secateur.model.module import Model
from secateur.native.advice import excluding, without_step
from secateur.native.calling import SENTENCE_HEAD, as_function
from secateur.native.stock_config import State, skeleton, with_fewer_layers, with_least_widths
from secateur.runtimes.checks import Expectation
from secateur.spec.errors import ExportError


@dataclass(frozen=True)
class StockNetwork:
    network: Any
    padding: int
    """Zeros that it computes with, and the cut model does not."""
    unused: list[str]
    """Layers beside the model's outputs, such as a pooler. Their weights are not known."""


def stock_network(model: Model, kind: Any, config: Any, expected: Expectation) -> StockNetwork:
    """The smallest network that gives the model's outputs."""
    channels, state = analyse(model), stock_state(model)
    _refuse_other_graphs(model, state.keys() - skeleton(kind, config).state_dict().keys(), kind)
    names = {id(tensor): model.graph.aliases.get(key, key) for key, tensor in state.items()}

    def build(config: Any, state: State) -> StockNetwork:
        stock = _filled(skeleton(kind, config).state_dict(), kind, config, state, channels, names)
        expected.check(as_function(stock.network, model), _inexact(kind))
        return stock

    # A class may refuse such sizes in any way, or treat its first layer as special.
    with suppress(Exception):
        shallow, renumbered = with_fewer_layers(kind, config, state)
        return build(with_least_widths(kind, shallow, renumbered), renumbered)
    try:
        return build(config, state)
    except (RuntimeError, ValueError) as error:  # a cut that leaves an axis in unequal parts
        raise ExportError(_inexact(kind)) from error


def stock_state(model: Model) -> State:
    """The tensors that belong in the class's `state_dict`."""
    keys = [name for name, role in model.graph.roles.items() if role != "constant"]
    return {
        key: model.tensor(key).detach()
        for key in (*keys, *model.graph.aliases)
        if not key.startswith(f"{SENTENCE_HEAD}.")
    }


def _inexact(kind: Any) -> str:
    return (
        f"{kind.__name__} gives other outputs with zeros in place of the cuts; use apply_to(net) "
        "or the ONNX file"
    )


def _refuse_other_graphs(model: Model, homeless: set[str], kind: Any) -> None:
    added = {node.kind for node in model.graph.nodes if was_added(node)}
    if "topk" in added:
        cause, fix = "merges tokens", without_step("merge_tokens", "tokens")
    elif added:
        cause, fix = "works at a lower resolution", without_step("resize", "resolution")
    elif homeless:
        cause = f"has further layers ({listing(sorted(homeless))})"
        fix = without_step("decompose", "ranks")
    else:
        return
    raise ExportError(f"the model {cause}, which {kind.__name__} cannot be told to do; {fix}")


def _filled(
    stock: State, kind: Any, config: Any, state: State, channels: Channels, names: dict[int, str]
) -> StockNetwork:
    """`names` has the model's own key for each tensor of `state`, by its id."""
    _refuse_normalised(
        channels, kind, [(names[id(t)], stock[key].shape) for key, t in state.items()]
    )
    network, padding, unused = kind(config).eval(), 0, []
    with torch.no_grad():
        for key, tensor in network.state_dict(keep_vars=True).items():
            if key in state:
                tensor.copy_(_padded(channels, names[id(state[key])], tensor.shape))
        for key, parameter in network.named_parameters():
            if key in state:
                padding += parameter.numel() - state[key].numel()
            elif re.search(r"\.\d+\.", key):  # in one of a stack of layers, so a dropped block
                padding += parameter.zero_().numel()
            else:
                parameter.zero_()
                unused.append(key.removesuffix(".weight").removesuffix(".bias"))
    return StockNetwork(network, padding, [*dict.fromkeys(unused)])


def _refuse_normalised(channels: Channels, kind: Any, shapes: list[tuple[str, torch.Size]]) -> None:
    """Zeros would change a LayerNorm's mean and variance."""
    layers: dict[int, str] = {}
    for name, shape in shapes:
        tensor = channels.model.tensor(name)
        for labels, cut, stock in zip(channels.stored[name], tensor.shape, shape, strict=True):
            units = channels.unit[labels]
            if cut < stock and not channels.exact[units].all():
                layers.setdefault(int(units.max()), name.rpartition(".")[0] or name)
    if layers:
        raise ExportError(
            f"channels that a norm averages over were cut, to widths that the config of "
            f"{kind.__name__} cannot state; {excluding([*dict.fromkeys(layers.values())])}"
        )


def _padded(channels: Channels, name: str, shape: torch.Size) -> Tensor:
    """With zeros behind each of an axis's parts, such as the queries, keys and values of one."""
    tensor = channels.model.tensor(name)
    fill = float(name.endswith("running_var"))
    for axis, (labels, length) in enumerate(zip(channels.stored[name], shape, strict=True)):
        if missing := length - tensor.shape[axis]:
            units = channels.unit[labels]
            ends = np.diff(units == units[-1], append=False) & (units == units[-1])
            parts = 1 if units[-1] == FIXED else int(ends.sum())
            split = tensor.movedim(axis, -1).unflatten(-1, (parts, -1))
            padded = functional.pad(split, (0, missing // parts), value=fill)
            tensor = padded.flatten(-2).movedim(-1, axis)
    return tensor
