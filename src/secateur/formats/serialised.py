"""From the graph JSON of a `.pt2` (torch/_export/serde/schema.py) to raw nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pydantic_core import from_json

from secateur.model import operators
from secateur.model.graph import Device, Node, Value
from secateur.model.limits import MAX_NESTING, MAX_NODES, check_limit
from secateur.spec.errors import InvalidModelError

DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_STRIDED = 7
_ATEN = "torch.ops.aten."
_BLOCKS = tuple(f"torch.ops.higher_order.wrap_with_{x}" for x in ("set_grad_enabled", "autocast"))
_ARITHMETIC = ("_operator.", "math.", "torch.sym_")


def read_nodes(graph: Any, inputs: Sequence[Any]) -> tuple[list[Node], list[Any]]:
    """The graph's calls and its results, given what each of its inputs stands for."""
    nodes: list[Node] = []
    return nodes, _Block(nodes, depth=0).read(graph, inputs)


def read_output(structure: Any, results: list[Any]) -> Any:
    """The results in plain containers, nested as a serialised pytree says."""
    remaining = iter(results)

    def build(spec: Any, depth: int) -> Any:
        check_limit("levels of nesting", depth, MAX_NESTING)
        if spec["type"] is None:
            return next(remaining)
        branches = [build(child, depth + 1) for child in spec["children_spec"]]
        if keys := _keys(spec["context"]):
            return dict(zip(keys, branches, strict=True))
        return branches if spec["type"] == "builtins.list" else tuple(branches)

    return build(structure, 0)


def _keys(context: Any) -> list[str] | None:
    """A dict's keys. For a named tuple the context is its class, which is not looked up."""
    if isinstance(context, str) and context.startswith("["):
        return [str(key) for key in from_json(context)]
    return None


class _Block:
    """A graph, or a `no_grad` or `autocast` block inside one, with names of its own."""

    def __init__(self, nodes: list[Node], depth: int) -> None:
        check_limit("levels of nesting", depth, MAX_NESTING)
        self.nodes = nodes
        self.depth = depth
        self.known: dict[str, Any] = {}

    def read(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        for argument, value in zip(graph["inputs"], inputs, strict=True):
            self.define([argument], [value])
        for call in graph["nodes"]:
            check_limit("nodes in its graph", len(self.nodes), MAX_NODES)
            self.define(call["outputs"], self.call(call))
        return [self.argument(result) for result in graph["outputs"]]

    def call(self, call: Any) -> list[Any]:
        """Add the call's nodes, and return a value for each of its outputs."""
        target, scope = call["target"], _scope(call["metadata"])
        if target in _BLOCKS:
            return self.inline([entry["arg"] for entry in call["inputs"]])
        if not target.startswith((_ATEN, *_ARITHMETIC)):
            raise InvalidModelError(
                f"{scope or 'its program'} calls {target!r:.120}, which is not an ATen operator; "
                "write that part with torch's own functions, and with no torch.cond"
            )
        given = [(entry["name"], self.argument(entry["arg"])) for entry in call["inputs"]]
        if target.startswith(_ATEN):
            op = target.removeprefix(_ATEN)
            args = operators.bind(op, kwargs=dict(given))
        else:
            op = f"size.{target.rpartition('.')[2]}"
            args = dict(zip("abc", (value for _, value in given), strict=False))
        name = f"{op.partition('.')[0].strip('_')}_{len(self.nodes)}"
        self.nodes.append(Node(name, op, args, scope))
        outputs = call["outputs"]
        if len(outputs) == 1 and "as_tensors" not in outputs[0]:
            return [Value(name)]
        return [Value(name, item) for item, _ in enumerate(_names(outputs))]

    def inline(self, args: list[Any]) -> list[Any]:
        """A block's arguments are its flags, its graph, and that graph's inputs."""
        place = next(index for index, arg in enumerate(args) if "as_graph" in arg)
        operands = [self.argument(arg) for arg in args[place + 1 :]]
        return _Block(self.nodes, self.depth + 1).read(args[place]["as_graph"]["graph"], operands)

    def define(self, outputs: list[Any], values: list[Any]) -> None:
        names = zip(_names(outputs), values, strict=False)
        self.known.update({name: value for name, value in names if name is not None})

    def argument(self, argument: Any) -> Any:
        ((kind, value),) = argument.items()
        match kind:
            case "as_none":
                return None
            case "as_int" | "as_bool" | "as_string" | "as_ints" | "as_bools" | "as_strings":
                return value
            case "as_float":
                return float(value)  # infinities come as words
            case "as_floats":
                return [float(item) for item in value]
            case "as_name":
                return self.known[value]
            case "as_tensor":
                return self.known[value["name"]]
            case "as_tensors":
                return [self.known[item["name"]] for item in value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.argument(value)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self.argument(item) for item in value]
            case "as_scalar_type":  # models are held in float32, whatever they were saved in
                return torch.float32 if DTYPES[value].is_floating_point else DTYPES[value]
            case "as_memory_format":
                return _MEMORY_FORMATS[value]
            case "as_layout" if value == _STRIDED:
                return torch.strided
            case "as_device":
                return Device.INPUT
        raise InvalidModelError(
            f"its program has an argument of the kind {kind!r:.60}; export a model that computes "
            "on dense tensors and plain numbers"
        )


def _names(outputs: list[Any]) -> Iterator[str | None]:
    for output in outputs:
        ((kind, value),) = output.items()
        for item in value if kind == "as_tensors" else [value]:
            yield item.get("name", item.get("as_name")) if isinstance(item, dict) else None


def _scope(metadata: Any) -> str:
    """The innermost module of a stack that is written `key,path,class;key,path,class`."""
    innermost = metadata.get("nn_module_stack", "").rpartition(";")[2]
    return innermost.partition(",")[2].partition(",")[0]
