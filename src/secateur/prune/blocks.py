"""Dropping whole residual branches: a convolutional block, an attention, or an MLP.

A dropped block saves more time than its MACs suggest (Wang and Wu, "Practical Network Acceleration
with Tiny Sets", 2023). That paper tries every block with a quick repair. Here they are ranked with
none, on a few samples, and only the set that is to go is repaired and tried. A gradient cannot rank
them: scaling a dominant branch looks harmless, though dropping it is not.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from secateur.cost.macs import node_macs
from secateur.model.editing import GraphEditor
from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, Value, map_leaves
from secateur.model.module import Model
from secateur.prune.stranded_norms import stranded_norms
from secateur.reconstruct.calibration import Calibration
from secateur.tasks import task_of


@dataclass(frozen=True, eq=False)
class Block:
    """`join` computes `shortcut + branch`."""

    name: str
    join: Node
    shortcut: Value
    branch: Value
    nodes: Sequence[Node]
    """Those that only the branch needs, in running order."""
    layers: Sequence[str]


def find_blocks(model: Model) -> list[Block]:
    """In running order. Of branches within branches, only the innermost count."""
    graph, macs, blocks = model.graph, node_macs(model), dict[str, Block]()
    place = {node.name: index for index, node in enumerate(graph.nodes)}
    for join in filter(partial(_is_sum, model), graph.nodes):
        sides = [(value, _only_for(graph, join, value)) for value in (join["self"], join["other"])]
        sides.sort(key=lambda side: sum(macs.get(name, 0) for name in side[1]))
        (shortcut, projection), (branch, names) = sides
        nodes = [graph.by_name[name] for name in sorted(names, key=place.__getitem__)]
        forks = {shortcut.name}.union(*(graph.by_name[name].sources for name in projection))
        weighted = [
            n for n in nodes if n.name in macs and not all(map(graph.is_activation, n.operands))
        ]
        reads_fork = any(forks.intersection(node.sources) & graph.activations for node in nodes)
        if weighted and reads_fork and names.isdisjoint(blocks):
            layers = list(dict.fromkeys(map(model.layer_of, weighted)))
            blocks[join.name] = Block(_name(layers), join, shortcut, branch, nodes, layers)
    return list(blocks.values())


def drop_blocks(model: Model, blocks: Collection[Block]) -> Model:
    """The model with the blocks' shortcuts in place of their sums. It shares its tensors."""
    graph, editor = model.graph, GraphEditor(model)
    bypassed = {block.join.name: block.shortcut for block in blocks}
    heirs = merged_norms(model, blocks)
    bypassed |= {name: graph.by_name[name].operand for name in heirs}
    last = {heir: name for name, heir in heirs.items()}
    for node in graph.nodes:
        if node.kind == "relu" and node.operand.name in bypassed:
            earlier = graph.by_name.get(bypassed[node.operand.name].name)
            if earlier and earlier.kind == "relu":  # twice is as good as once
                bypassed[node.name] = Value(earlier.name)
        if node.name in bypassed:
            editor.redirect(Value(node.name), editor.current(bypassed[node.name]))
        elif node.name in last:  # it takes the name of the value that a repair is to aim at
            renamed = replace(editor.rewired(node), name=last[node.name])
            editor.redirect(Value(node.name), editor.append(renamed))
        else:
            editor.append(editor.rewired(node))
    return editor.finish()


def merged_norms(model: Model, blocks: Collection[Block]) -> dict[str, str]:
    """The norms that go with these blocks, each with the one that takes its place."""
    shortcuts = {block.join.name: block.shortcut for block in blocks}
    return stranded_norms(model, shortcuts, {n.name for block in blocks for n in block.nodes})


@torch.no_grad()
def block_losses(
    model: Model,
    drops: Sequence[tuple[Block, ...]],
    calibration: Calibration,
    progress: Callable[[float], None],
) -> list[float]:
    """The divergence that each of these drops alone causes. The layers before it run only once."""
    graph, task, tensors = model.graph, task_of(model.card), calibration.tensors(model)
    joins, roots = {blocks[0].join.name: blocks for blocks in drops}, dict.fromkeys(drops, 0.0)
    for done, batch in enumerate(calibration.batches()):
        inputs = tuple(tensor.clone() for tensor in batch.inputs)  # a model may write into them
        env, without = Interpreter.start(graph, inputs, tensors.__getitem__, batch.mask), {}
        for place, node in enumerate(graph.nodes):
            if blocks := joins.get(node.name):
                fork = replace(env, values=map_leaves(_cloned, env.values))
                bypass = {block.join.name: partial(_shortcut, block) for block in blocks}
                fork.run(graph, graph.nodes[place:], bypass)
                without[blocks] = fork[graph.output]
                progress(min(1, done * calibration.batch_size / len(calibration)))
            env.run(graph, [node])
        for blocks, output in without.items():
            each = task.divergence(output, env[graph.output], replace(batch, labels=None))
            # Roots are averaged, since a plain mean of so few samples is ruled by one.
            roots[blocks] += float(each.clamp(min=0).sqrt().nan_to_num(1e15).sum())
    return [(total / len(calibration)) ** 2 for total in roots.values()]


def _shortcut(block: Block, env: Interpreter, join: Node) -> Tensor:
    return env[block.shortcut]


def _cloned(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _is_sum(model: Model, node: Node) -> bool:
    if node.op != "add.Tensor" or node["alpha"] != 1 or node["self"] == node["other"]:
        return False
    one, other = node["self"], node["other"]
    both = model.graph.is_activation(one) and model.graph.is_activation(other)
    return both and model.shapes[one].shape == model.shapes[other].shape


def _only_for(graph: Graph, join: Node, value: Value) -> set[str]:
    """The nodes that nothing would need if the sum no longer read `value`."""
    returned = {output.name for output in graph.outputs}
    found, waiting = set[str](), [value.name]
    while waiting:
        name = waiting.pop()
        readers = {user.name for user in graph.users[name]} - found
        if name == value.name:
            readers.discard(join.name)
        if not readers and name in graph.by_name and name not in returned | found:
            found.add(name)
            waiting += graph.by_name[name].sources
    return found


def _name(layers: Sequence[str]) -> str:
    """The module that holds all the layers, or else the first of them."""
    levels = zip(*(layer.split(".") for layer in layers), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared) or layers[0]
