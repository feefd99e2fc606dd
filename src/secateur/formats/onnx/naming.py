"""Names for the layers and tensors of a graph that came from ONNX.

A layer is named after its weight where the exporter kept the `state_dict` key. Folding a batch norm
loses that, so the next best is the module path in its node's name, and then the node's name itself.
"""

import re
from dataclasses import replace
from functools import partial

import onnx
from torch import Tensor, nn

from secateur.formats.onnx.builder import GraphBuilder
from secateur.model.graph import Graph, Node, Role, Stored, map_leaves
from secateur.model.limits import MAX_NESTING

_LAYER_ROLES: dict[str, Role] = {
    "weight": "parameter",
    "bias": "parameter",
    "running_mean": "buffer",
    "running_var": "buffer",
}
_RESERVED = frozenset([*dir(nn.Module()), *_LAYER_ROLES])


def scope_of(node: onnx.NodeProto) -> str:
    """The path of the module that made a node, as far as the exporter recorded it."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if scopes := metadata.get("pkg.torch.onnx.name_scopes"):  # "['', 'a', 'a.b', 'conv2d_3']"
        return _safe("".join(re.findall(r"'([^']*)'", scopes)[-2:-1]))
    parts: list[str] = []
    for part in node.name.strip("/").split("/")[: -1 if "/" in node.name else None]:
        # The TorchScript exporter writes /layer1/layer1.0/conv1/Conv.
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return _safe(".".join(parts))


def name_tensors(graph: Graph, builder: GraphBuilder) -> tuple[Graph, dict[str, Tensor]]:
    """The graph with `state_dict` keys for its constants, and the tensors under those."""
    keys = _Keys(builder)
    nodes = tuple(keys.rename(node) for node in graph.nodes)
    return replace(graph, nodes=nodes, roles=keys.roles), keys.tensors


class _Keys:
    """Gives each use of a vector a tensor of its own.

    Exporters store equal tensors once, such as the zero biases of unrelated layers, and sharing
    one would tie those layers' channels. Equal matrices are taken to be shared on purpose.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.tensors: dict[str, Tensor] = {}
        self.roles: dict[str, Role] = {}
        self._layers: dict[object, str] = {}
        self._shared: dict[Stored, Stored] = {}
        self._folders: set[str] = set()

    def rename(self, node: Node) -> Node:
        own = {k: v for k, v in node.args.items() if k in _LAYER_ROLES and isinstance(v, Stored)}
        rest = {name: value for name, value in node.args.items() if name not in own}
        if own:
            node = replace(node, scope=self._layer(node, own))
        changes = map_leaves(partial(self._loose, node), rest)
        for name, ref in own.items():
            changes[name] = self._keep(f"{node.scope}.{name}", ref, _LAYER_ROLES[name])
        return node.with_args(**changes)

    def _layer(self, node: Node, own: dict[str, Stored]) -> str:
        first = next(iter(own.values()))
        identity = (node.kind, *own.items()) if self._is_matrix(first) else node.name
        if identity not in self._layers:
            stem, _, leaf = self.builder.labels.get(first.name, "").rpartition(".")
            wanted = [_safe(stem)] * (leaf in _LAYER_ROLES) + [node.scope]
            # A vector's label may be that of an equal one in another layer.
            if not self._is_matrix(first) and "." in node.scope:
                wanted.reverse()
            free = (path for path in wanted if path and not self._is_taken(path))
            self._layers[identity] = next(free, None) or self._unique(node.scope or node.name)
        return self._layers[identity]

    def _loose(self, node: Node, leaf: object) -> object:
        """A tensor outside any layer is never trained: it may be a grid of anchors or a mask."""
        if not isinstance(leaf, Stored):
            return leaf
        if leaf in self._shared:
            return self._shared[leaf]
        label = self.builder.labels.get(leaf.name, "")
        named = re.fullmatch(r"[A-Za-z][\w.]*", label)
        key = self._unique(_safe(label) if named else f"constants.{node.name}")
        kept = self._keep(key, leaf, "buffer" if named else "constant")
        if self._is_matrix(leaf):
            self._shared[leaf] = kept
        return kept

    def _keep(self, key: str, ref: Stored, role: Role) -> Stored:
        if key not in self.tensors:
            tensor = self.builder.tensors[ref.name]
            self.builder.spend(tensor.nbytes)
            self.tensors[key], self.roles[key] = tensor.contiguous().clone(), role
            parts = key.split(".")
            self._folders |= {".".join(parts[:end]) for end in range(1, len(parts))}
        return Stored(key)

    def _is_matrix(self, ref: Stored) -> bool:
        return sum(length > 1 for length in self.builder.shape(ref)) > 1

    def _is_taken(self, path: str) -> bool:
        parts = path.split(".")
        prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return path in self._folders or any(prefix in self.tensors for prefix in prefixes)

    def _unique(self, path: str) -> str:
        if not self._is_taken(path):
            return path
        if not self._is_taken(beside := f"{path}_{len(self.tensors)}"):
            return beside
        return self._unique(path.replace(".", "_") + "_")


def _safe(path: str) -> str:
    """A dotted path that a module tree can hold."""
    parts = [re.sub(r"\W+", "_", part, flags=re.ASCII).strip("_")[:48] for part in path.split(".")]
    named = [f"{part}_" if part in _RESERVED else part for part in parts if part]
    return ".".join(named[: MAX_NESTING // 2])
