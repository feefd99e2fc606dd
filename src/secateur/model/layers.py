"""Lifting a graph's calls back into `nn` layers under their original names.

An exported module is frozen in one mode. Real layers bring back `train()` and `eval()`, hooks,
and everything else that looks at a model's children.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, Stored

CONVOLUTIONS = tuple(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))

_TENSOR_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class LayerSpec:
    """How to construct a layer. Sizes come from the tensors, so a cut never has to edit them."""

    kind: type[nn.Module]
    options: dict[str, Any]


def lift(graph: Graph, shapes: Interpreter) -> tuple[dict[str, LayerSpec], dict[str, str]]:
    """The layers by their paths, and for each lifted node the path of the layer that it calls."""
    layers: dict[str, LayerSpec] = {}
    paths: dict[str, str] = {}
    taken = _busy_paths(graph)
    for node in graph.nodes:
        if "dropout" in node.kind:
            layer = _dropout(node, shapes)
            own = node.scope and not taken[node.scope]
            path = node.scope if own else f"{node.scope}.{node.name}_layer".lstrip(".")
        elif node.kind in _BUILDERS and (owner := _owner(node, graph)):
            layer, path = layer_spec(node, shapes), owner
        else:
            continue
        # A second call with other options, such as another stride, stays a plain call.
        if layer is not None and layers.setdefault(path, layer) == layer:
            paths[node.name] = path
    return layers, paths


def layer_spec(node: Node, shapes: Interpreter) -> LayerSpec | None:
    """The layer with tensors that would make this call, if torch has one."""
    return _BUILDERS[node.kind](node, shapes) if node.kind in _BUILDERS else None


def _busy_paths(graph: Graph) -> Counter[str]:
    """The modules that hold a tensor or do anything but dropout, and their ancestors."""
    paths = [node.scope for node in graph.nodes if "dropout" not in node.kind]
    return Counter(prefix for path in [*paths, *graph.roles] for prefix in _prefixes(path))


def _prefixes(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def _owner(node: Node, graph: Graph) -> str | None:
    """The module that holds exactly the node's tensors, under their usual names."""
    arguments = {name: node.args[name] for name in _TENSOR_ARGUMENTS if name in node.args}
    holders = [ref.name.rpartition(".")[0] for ref in arguments.values() if isinstance(ref, Stored)]

    def held(path: str, name: str) -> Stored | None:
        key = graph.aliases.get(f"{path}.{name}", f"{path}.{name}")
        return Stored(key) if key in graph.roles else None

    for path in [node.scope, *holders] if holders else []:
        if path and all(held(path, name) == ref for name, ref in arguments.items()):
            return path
    return None


def _convolution(node: Node, shapes: Interpreter) -> LayerSpec:
    rows, columns, *kernel = shapes[node["weight"]].shape
    sides = (rows, columns * node["groups"])
    transposed = "transpose" in node.kind
    options = {
        "in_channels": sides[0] if transposed else sides[1],
        "out_channels": sides[1] if transposed else sides[0],
        "kernel_size": tuple(kernel),
        "groups": node["groups"],
        "bias": node["bias"] is not None,
    }
    for name in ("stride", "padding", "dilation", "output_padding"):
        if isinstance(value := node.args.get(name), list):
            options[name] = tuple(value * len(kernel) if len(value) == 1 else value)
        elif value is not None:
            options[name] = value
    return LayerSpec(getattr(nn, f"Conv{'Transpose' * transposed}{len(kernel)}d"), options)


def _linear(node: Node, shapes: Interpreter) -> LayerSpec | None:
    weight = shapes[node["weight"]]
    if weight.ndim != 2:
        return None
    rows, columns = weight.shape
    bias = node["bias"] is not None
    return LayerSpec(nn.Linear, {"in_features": columns, "out_features": rows, "bias": bias})


def _running_norm(node: Node, shapes: Interpreter) -> LayerSpec | None:
    """Batch norm and instance norm."""
    inputs = shapes[node.operand]
    tracked = node["running_mean"] is not None
    from_batch = node.args.get("training", node.args.get("use_input_stats"))
    if (
        from_batch == tracked
        or inputs.ndim > 5
        or (node["weight"] is None) != (node["bias"] is None)
    ):
        return None
    family = "BatchNorm" if node.kind == "batch_norm" else "InstanceNorm"
    options = {
        "num_features": inputs.shape[1],
        "eps": node["eps"],
        "momentum": node["momentum"] or None,  # torch passes 0 for a cumulative average
        "affine": node["weight"] is not None,
        "track_running_stats": tracked,
    }
    return LayerSpec(getattr(nn, f"{family}{max(inputs.ndim - 2, 1)}d"), options)


def _layer_norm(node: Node, shapes: Interpreter) -> LayerSpec | None:
    options = {"normalized_shape": tuple(node["normalized_shape"]), "eps": node["eps"]}
    if node.kind == "rms_norm":
        return LayerSpec(nn.RMSNorm, options)
    if node["weight"] is None:
        return None
    return LayerSpec(nn.LayerNorm, options | {"bias": node["bias"] is not None})


def _group_norm(node: Node, shapes: Interpreter) -> LayerSpec | None:
    if node["weight"] is None or node["bias"] is None:
        return None
    channels = shapes[node.operand].shape[1]
    options = {"num_groups": node["num_groups"], "num_channels": channels, "eps": node["eps"]}
    return LayerSpec(nn.GroupNorm, options)


def _prelu(node: Node, shapes: Interpreter) -> LayerSpec:
    return LayerSpec(nn.PReLU, {"num_parameters": shapes[node["weight"]].numel()})


def _dropout(node: Node, shapes: Interpreter) -> LayerSpec | None:
    kinds: dict[str, type[nn.Module] | None] = {
        "dropout": nn.Dropout,
        "alpha_dropout": nn.AlphaDropout,
        "feature_alpha_dropout": nn.FeatureAlphaDropout,
        "feature_dropout": getattr(nn, f"Dropout{shapes[node.operand].ndim - 2}d", None),
    }
    kind = kinds.get(node.kind)
    return LayerSpec(kind, {"p": node["p"]}) if kind and not node["train"] else None


_BUILDERS: dict[str, Callable[[Node, Interpreter], LayerSpec | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "linear": _linear,
    "batch_norm": _running_norm,
    "instance_norm": _running_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _layer_norm,
    "group_norm": _group_norm,
    "prelu": _prelu,
}
