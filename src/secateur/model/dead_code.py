"""Dropping the nodes and the tensors that a graph's outputs do not need."""

from dataclasses import replace

from secateur.model import operators
from secateur.model.graph import Graph, Node, Stored


def computes_size(node: Node) -> bool:
    """Whether it gives a number. Only a graph that is not yet canonical has such nodes."""
    return node.kind in ("size", "sym_size", "sym_numel")


def drop_dead_nodes(graph: Graph) -> Graph:
    needed = {value.name for value in graph.outputs}
    kept = []
    for node in reversed(graph.nodes):
        if node.name in needed or (not computes_size(node) and operators.mutates(node)):
            needed.update(node.sources)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def drop_unused_tensors(graph: Graph) -> Graph:
    used = {ref.name for node in graph.nodes for ref in node.operands if isinstance(ref, Stored)}
    # A batch norm counts its batches only in training, which a captured graph does not show.
    used |= {
        name.removesuffix("running_mean") + "num_batches_tracked"
        for name in used
        if name.endswith("running_mean")
    }
    return replace(
        graph,
        roles={name: role for name, role in graph.roles.items() if name in used},
        aliases={alias: name for alias, name in graph.aliases.items() if name in used},
    )
