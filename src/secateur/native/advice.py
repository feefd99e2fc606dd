"""Why a module's forward cannot take a cut, and the options that leave that cut out."""

import json
import re
from collections.abc import Sequence

from torch import nn

from secateur.model.graph import Node
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.native.grafting import Graft
from secateur.native.lockstep import Parting
from secateur.spec.errors import ExportError

_SIZED = re.compile(r"reshape|unflatten|split.*|chunk|slice|narrow|expand|.*pad.*")
"""Operators that may have a width written into the forward."""


def without_step(step: str, kind: str) -> str:
    return f'leave out the step `{step}`, or "{kind}" from the `cuts` of `compress`'


def excluding(patterns: Sequence[str], step: str = "prune") -> str:
    return f'give `{step}` or `compress` "exclude": {json.dumps([*patterns])}'


def refusal(graft: Graft, layers: Sequence[Node], parting: Parting) -> ExportError:
    """`layers` are those at which the module was compared with the model."""
    model, nodes = graft.model, graft.model.graph.nodes
    start = nodes.index(parting.matched[-1]) + 1 if parting.matched else 0
    compared = {node.name for node in layers if _is_visible(graft, node)}
    end = next((n for n in range(start, len(nodes)) if nodes[n].name in compared), len(nodes) - 1)
    between = nodes[start : end + 1]
    sized = (node.scope for node in between[::-1] if _SIZED.fullmatch(node.kind))
    place = next((scope for scope in sized if scope in parting.suspects), None)
    if place is None:
        custom = (path for path in parting.suspects if path not in model.lifted.values())
        place = next(custom, "")

    fixes = []
    if dropped := [path for path in graft.dropped if path in parting.suspects]:
        place = dropped[-1].rpartition(".")[0]
        fixes.append(f"keep that block: {without_step('drop_blocks', 'blocks')}")
    elif split := {graft.factors.get(model.layer_of(node), "") for node in between} - {""}:
        patterns = sorted({_pattern(graft, layer, place) for layer in split})
        fixes.append(f"keep those layers in one piece: {excluding(patterns, 'decompose')}")
    else:
        if graft.resizes:
            fixes.append(f"keep the resolution: {without_step('resize', 'resolution')}")
        if writers := _writers(model, nodes[end], {node.name for node in between}):
            patterns = sorted({_pattern(graft, layer, place) for layer in writers})
            fixes.append(f"keep those channels: {excluding(patterns)}")
    fixes.append("use the model as it is, which is an nn.Module too")
    kind = type(graft.modules.get(place, graft.module)).__name__
    return ExportError(
        f"the forward of {f'{place} ({kind})' if place else kind} cannot take the cut: "
        f"{parting.reason}. To mend that, {'; or '.join(fixes)}"
    )


def _is_visible(graft: Graft, node: Node) -> bool:
    """Torch's attention is one call, whose two linears cannot be watched."""
    return not isinstance(graft.modules.get(node.scope), nn.MultiheadAttention)


def _writers(model: Model, last: Node, between: set[str]) -> set[str]:
    """The layers whose output channels meet between the last layer in step and the next."""
    found, seen, waiting = set[str](), set[str](), [last]
    while waiting:
        node = waiting.pop()
        if writes := node.kind in ("linear", *CONVOLUTIONS):
            found.add(model.layer_of(node))
        if not writes or node.name in between:
            fresh = {*node.sources} & model.graph.by_name.keys() & model.graph.activations - seen
            seen |= fresh
            waiting += [model.graph.by_name[name] for name in fresh]
    return found


def _pattern(graft: Graft, layer: str, place: str) -> str:
    """The layer in every block like the one at `place`, since each would fail in turn."""
    parts, depth = layer.split("."), place.count(".") + 1
    for index, part in reversed([*enumerate(parts[:-1] if len(parts) <= depth else parts)]):
        listed = isinstance(graft.modules.get(".".join(parts[:index])), nn.ModuleList)
        if index < depth or listed:
            parts[index] = re.sub(r"\d+$", "*", part)
    return ".".join(parts)
