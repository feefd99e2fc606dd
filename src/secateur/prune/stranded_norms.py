"""The LayerNorms of a post-norm layer, such as BERT's, whose branches have all been dropped.

They would follow each other and the norm before them with nothing between. That one does for all,
once it gives each channel the mean and deviation that the last of them gave. On sentence embedders
this loses less than keeping them all, and up to ten times less than just removing them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.model.execution import Interpreter, run_with_hooks
from secateur.model.graph import Graph, Node, Stored, Value
from secateur.model.inputs import real_positions
from secateur.model.module import Model

_NUMBERED_MODULE = re.compile(r".*?\.\d+(?=\.)")


def stranded_norms(model: Model, bypassed: Mapping[str, Value], gone: set[str]) -> dict[str, str]:
    """Each with the earlier norm that takes its place, by their nodes' names, in running order.

    `bypassed` has the shortcut of each dropped branch's sum, and `gone` the branches' nodes.
    """
    graph, left = model.graph, defaultdict[str, list[Node]](list)
    for node in graph.nodes:
        weighted = any(isinstance(ref, Stored) for ref in node.operands)
        if weighted and node.name not in gone and (layer := _NUMBERED_MODULE.match(node.scope)):
            left[layer[0]].append(node)
    heirs: dict[str, str] = {}
    for nodes in left.values():
        earlier = [_norm_before(graph, node, bypassed, gone) for node in nodes]
        for node, name in zip(nodes, earlier, strict=True) if all(earlier) else ():
            heirs[node.name] = heirs.get(name, name)
    return heirs


@torch.no_grad()
def match_moments(
    student: Model, teacher: Model, heirs: Mapping[str, str], batches: Iterable[Batch]
) -> None:
    """Rescale each heir in place, from what it gave in the teacher to what its last norm gave."""
    last = {heir: name for name, heir in heirs.items()}
    rows = {name: list[Tensor]() for name in (*last, *last.values())}

    def record(env: Interpreter, node: Node) -> Tensor:
        output: Tensor = env.call(node)
        real = real_positions(env.mask, output.shape, teacher.shapes[Value(node.name)].shape, -1)
        rows[node.name].append(output.flatten(0, -2) if real is None else output[real[..., 0]])
        return output

    hooks = dict.fromkeys(rows, record)
    for batch in batches if rows else ():
        run_with_hooks(teacher.graph, teacher.tensor, *batch.inputs, hooks=hooks, mask=batch.mask)
    for heir, name in last.items():
        (was, mean), (wanted, centre) = (
            torch.std_mean(torch.cat(rows[n]), 0) for n in (heir, name)
        )
        node, scale = student.graph.by_name[name], (wanted / was).nan_to_num(1, 1)
        student.tensor(node["weight"].name).mul_(scale)
        student.tensor(node["bias"].name).sub_(mean).mul_(scale).add_(centre)


def _norm_before(graph: Graph, node: Node, bypassed: Mapping[str, Value], gone: set[str]) -> str:
    """The norm whose output this norm would read, and nothing else would. Empty if none is."""
    if not _is_plain_norm(graph, node) or node.operand.name not in bypassed:
        return ""
    earlier = graph.by_name.get(bypassed[node.operand.name].name)
    while earlier and len({user.name for user in graph.users[earlier.name]} - gone) == 1:
        if earlier.kind != "dropout":
            is_output = Value(earlier.name) in graph.outputs
            return earlier.name if _is_plain_norm(graph, earlier) and not is_output else ""
        earlier = graph.by_name.get(earlier.operand.name)
    return ""


def _is_plain_norm(graph: Graph, node: Node) -> bool:
    return (
        node.kind == "layer_norm"
        and len(node["normalized_shape"]) == 1
        and all(graph.is_private(node[name]) for name in ("weight", "bias"))
    )
