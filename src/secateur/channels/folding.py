"""Folding computed weights, as from pruning hooks, weight norm or LoRA, into stored ones.

Only a stored weight can be refitted, factored or masked.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from secateur.channels.columns import weights_of
from secateur.model import operators
from secateur.model.comparison import difference, outputs
from secateur.model.dead_code import drop_dead_nodes, drop_unused_tensors
from secateur.model.graph import Graph, Node, Role, Size, Stored, Value, leaves, map_leaves
from secateur.model.inputs import examples
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.model.origin import Origin

_WEIGHTS = {
    **dict.fromkeys(["linear", *CONVOLUTIONS], ("weight", "bias")),
    "matmul": ("other",),
    "mm": ("mat2",),
}
"""The arguments that are folded."""


def fold_weights(model: Model, note: Callable[[str], None]) -> Model:
    """The same function with plain weights, or `model` itself if it has none to fold."""
    keys = _name(model.graph, _foldable(model))
    if not keys:
        return model
    values = weights_of(model)
    folded = {key: values[value].contiguous().clone() for value, key in keys.items()}
    hooked = {key: _hook_mask(model, value) for value, key in keys.items()}
    graph = _substitute(model.graph, keys)
    tensors = model.tensors() | folded
    masks = {name: mask for name, mask in model.masks.items() if name in graph.roles}
    masks |= {key: mask for key, mask in hooked.items() if mask is not None}
    # Without its pruning hooks the source's class takes these weights. Any other would alter them.
    origin = model.origin
    if origin and not origin.kept and hooked.keys() <= masks.keys():
        origin = Origin(graph, origin.dropped)
    else:
        origin = None
    plain = Model(graph, {name: tensors[name] for name in graph.roles}, model.card, masks, origin)

    inputs = examples(model.card, 2)
    if difference(outputs(model, inputs), outputs(plain, inputs)):
        return model  # something writes into a weight as the model runs
    first, *others = folded
    note(
        f"{first}{f' and {len(others)} more' if others else ''} were computed from other tensors "
        "as the model ran; the result stores their values in place of those"
    )
    return plain


def _foldable(model: Model) -> dict[Value, tuple[Node, str]]:
    """The computed weights whose folding adds no parameters, each with its node and argument.

    That leaves a tied weight tied, and a product of low-rank factors as it is.
    """
    graph, made_of = model.graph, _parameters_behind(model.graph)
    found = {
        value: (node, argument)
        for node in graph.nodes
        for argument in _WEIGHTS.get(node.kind, ())
        if node.name in graph.activations
        and isinstance(value := node[argument], Value)
        and made_of.get(value.name)
    }
    while found:
        remaining, worthwhile = _substitute(graph, dict.fromkeys(found, "")).roles.keys(), {}
        for value, use in found.items():
            kin = [other for other in found if made_of[other.name] & made_of[value.name]]
            freed = {name for other in kin for name in made_of[other.name]} - remaining
            added = sum(model.shapes[other].numel() for other in kin)
            if added <= sum(model.tensor(name).numel() for name in freed):
                worthwhile[value] = use
        if len(worthwhile) == len(found):
            break
        found = worthwhile
    return found


def _parameters_behind(graph: Graph) -> dict[str, frozenset[str]]:
    """For each node whose result is the same in every call, the parameters that it is made of."""
    made_of: dict[str, frozenset[str]] = {}
    for node in graph.nodes:
        sized = any(isinstance(leaf, Size) for leaf in leaves(node.args))
        random = torch.Tag.nondeterministic_seeded in operators.lookup(node.op).tags
        if not (sized or random) and made_of.keys() >= set(node.sources):
            stored = (ref.name for ref in node.operands if isinstance(ref, Stored))
            own = frozenset(name for name in stored if graph.roles[name] == "parameter")
            made_of[node.name] = own.union(*(made_of[source] for source in node.sources))
    return made_of


def _name(graph: Graph, found: Mapping[Value, tuple[Node, str]]) -> dict[Value, str]:
    """A key for each folded weight: `weight` or `bias` in its layer, wherever that is free."""
    if not found:
        return {}
    rest = _substitute(graph, dict.fromkeys(found, ""))
    paths = [*rest.roles, *rest.aliases, *(node.scope for node in rest.nodes)]
    keys: dict[Value, str] = {}
    for value, (node, argument) in found.items():
        stem = f"{node.scope}.{'bias' if argument == 'bias' else 'weight'}".lstrip(".")
        names = (f"{stem}_{place}" if place else stem for place in count())
        keys[value] = next(n for n in names if not any(f"{p}.".startswith(f"{n}.") for p in paths))
        paths.append(keys[value])
    return keys


def _substitute(graph: Graph, keys: Mapping[Value, str]) -> Graph:
    """The graph with those values read from these keys, less what it then no longer needs."""

    def stored(leaf: object) -> object:
        return Stored(keys[leaf]) if isinstance(leaf, Value) and leaf in keys else leaf

    nodes = tuple(replace(node, args=map_leaves(stored, dict(node.args))) for node in graph.nodes)
    added: dict[str, Role] = dict.fromkeys(keys.values(), "parameter")
    aliases = {alias: name for alias, name in graph.aliases.items() if name not in added}
    graph = replace(graph, nodes=nodes, roles={**graph.roles, **added}, aliases=aliases)
    return drop_unused_tensors(drop_dead_nodes(graph))


def _hook_mask(model: Model, value: Value) -> Tensor | None:
    """The mask, where the value is `weight_mask * weight_orig` of `torch.nn.utils.prune`."""
    node = model.graph.by_name[value.name]
    names = (ref.name for ref in node.operands if isinstance(ref, Stored))
    stem = next((name.removesuffix("_orig") for name in names if name.endswith("_orig")), None)
    if node.kind != "mul" or f"{stem}_mask" not in model.graph.roles:
        return None
    return (model.tensor(f"{stem}_mask") != 0).expand(model.shapes[value].shape).contiguous()
