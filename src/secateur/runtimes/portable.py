"""Keeping the device out of an exported program, so that `.to("cuda")` is all that it takes.

Export writes down the device that it ran on wherever a tensor is made or converted.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from secateur.model import operators
from secateur.model.graph import Device, Node, Stored, Value, leaves
from secateur.model.module import Model

_ANCHOR = Stored("device_anchor")
"""A buffer that moves with the program. New tensors are made wherever it is."""

_FILLS = ("zeros.default", "ones.default", "full.default")


def without_devices(model: Model) -> Model:
    """The same function, in a graph where no result is on a named device."""
    old = model.graph
    if not any(Device.INPUT in leaves(node.args) for node in old.nodes):
        return model
    nodes = tuple(new for node in old.nodes for new in _placeless(model, node))
    graph, tensors = replace(old, nodes=nodes), model.tensors()
    if graph.uses[_ANCHOR]:
        graph = replace(graph, roles={**old.roles, _ANCHOR.name: "constant"})
        tensors[_ANCHOR.name] = torch.zeros(1)
    return Model(graph, tensors, model.card)


def drop_assertions(program: ExportedProgram, *, on_sizes: bool) -> None:
    """Export asserts, before each conversion, that the tensor is still on the CPU.

    It also asserts whatever held for the example's sizes, such as that a crop cut something off.
    The operators check what they really need.
    """
    checks = [torch.ops.aten._assert_tensor_metadata.default]
    if on_sizes:
        checks.append(torch.ops.aten._assert_scalar.default)
        program._guards_code = []
    for check in checks:
        for node in program.graph.find_nodes(op="call_function", target=check):
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _placeless(model: Model, node: Node) -> Iterator[Node]:
    def call(name: str, op: str, *args: object, **kwargs: object) -> Node:
        return Node(name, op, operators.bind(op, args, kwargs), node.scope)

    if node.args.get("device") is not Device.INPUT:
        yield node
        return
    dtype = model.shapes[Value(node.name)].dtype
    if node.op == "to.device":
        yield call(node.name, "to.dtype", node.operand, dtype, copy=node["copy"])
    elif node.operands:
        yield node.with_args(device=None)
    elif node.op in _FILLS:
        given = [node[name] for name in ("size", "fill_value") if name in node.args]
        yield call(node.name, f"new_{node.op}", _ANCHOR, *given, dtype=dtype)
    else:  # `arange` and its kin take no tensor, so they run on the CPU and are then moved
        made, place = (f"{node.name}_{end}_{len(model.graph.nodes)}" for end in ("made", "place"))
        yield replace(node, name=made)
        yield call(place, "new_zeros.default", _ANCHOR, [1], dtype=dtype)
        yield call(node.name, "type_as.default", Value(made), Value(place))
