"""`Model`: an `nn.Module` built from a graph and its tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from secateur.model import operators
from secateur.model.execution import Interpreter, infer_shapes, run_with_hooks
from secateur.model.graph import Graph, Node, Stored, main_output
from secateur.model.holders import FixedChildren, Holder
from secateur.model.inputs import bind, examples, placeholders
from secateur.model.kernels import call_layer
from secateur.model.layers import lift
from secateur.model.origin import Origin
from secateur.model.quantization import Quantization, checksum
from secateur.spec.models import Card

SHAPE_BATCH = 2
"""The batch size of `Model.shapes`. At 1, the batch axis would look like any broadcast axis."""


class Outputs(dict[str, Any]):
    """A dict of outputs that also answers `.logits`, as Hugging Face's do."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Model(FixedChildren):
    """A captured model. It takes the same tensors and has the same `state_dict` as its source.

    Get one from `capture`, `load_model` or `run`. The constructor adopts `tensors` without
    copying them.
    """

    # Unpickling then goes through the public name, whose import installs `writer`.
    __module__ = "secateur"

    writer: ClassVar[Callable[["Model", Path], Path]]
    """Installed by `runtimes.export`, a floor above, since it builds models to check its files."""
    _export_quantized: ClassVar[Callable[["Model"], bytes]]
    _apply_to: ClassVar[Callable[["Model", nn.Module, Mapping[str, Any]], nn.Module]]
    _save_pretrained: ClassVar[Callable[["Model", Path], Path]]
    """These two are installed by `native.methods`."""
    _quantization: Quantization | None = None

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        card: Card,
        masks: Mapping[str, Tensor] | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__()
        for node in graph.nodes:
            operators.check(node)
        self.graph = graph
        self.card = card
        self.masks = dict(masks or {})
        """For each masked parameter, True where a weight may differ from zero."""
        self.origin = origin
        """None where the model can no longer be expressed in its source's shapes."""
        self.shapes = infer_shapes(graph, tensors, placeholders(card, SHAPE_BATCH))
        layers, self.lifted = lift(graph, self.shapes)
        """For each node that calls an `nn` layer, that layer's path."""
        self._homes = {name: _split(name) for name in [*graph.roles, *graph.aliases]}
        with torch.device("meta"):
            built = {path: layer.kind(**layer.options) for path, layer in layers.items()}
        self._assemble(built, tensors)
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(self.graph.inputs, args, kwargs)
        layers = dict.fromkeys(self.lifted, self._call_layer)
        output = run_with_hooks(self.graph, self.tensor, *inputs, hooks=layers)
        # An exported file must load without this module's classes.
        if isinstance(output, dict) and not torch.compiler.is_exporting():
            return Outputs(output)
        return output

    main_output = staticmethod(main_output)

    def logits(self, inputs: Any) -> Tensor:
        """The output that is scored, whatever else the model returns."""
        return main_output(self(inputs))

    def example(self, batch: int = 2) -> Any:
        """A random input, the same every time; for a model with several, a dict of them."""
        inputs = examples(self.card, batch)
        return inputs[0] if len(inputs) == 1 else dict(zip(self.graph.inputs, inputs, strict=True))

    def save(self, path: str | Path) -> Path:
        """Write `.safetensors`, `.pt2`, `.onnx`, `.PRECISION.onnx` or a masked `.pt`, checked."""
        return Model.writer(self, Path(path))

    def apply_to(self, net: nn.Module, /, **fixed: Any) -> nn.Module:
        """A copy of the module that this model came from, with its cuts and weights, checked.

        The copy is in eval mode, and holds nothing of Secateur's. `fixed` are the arguments of the
        example that were not tensors.
        """
        return Model._apply_to(self, net, fixed)

    def save_pretrained(self, folder: str | Path) -> Path:
        """For a model from Hugging Face, write a folder that its own libraries load, checked."""
        return Model._save_pretrained(self, Path(folder))

    @property
    def quantization(self) -> Quantization | None:
        """What a `quantize` step made of these weights. None once they have changed."""
        form = self._quantization
        return form if form and form.checksum == checksum(self.tensors().values()) else None

    @quantization.setter
    def quantization(self, form: Quantization | None) -> None:
        self._quantization = form

    @property
    def int8(self) -> bytes | None:
        """The int8 ONNX file, if there is an int8 `quantization`."""
        form = self.quantization
        return Model._export_quantized(self) if form and form.precision == "int8" else None

    @property
    def output_shape(self) -> torch.Size:
        """Of the main output, at a batch of `SHAPE_BATCH`."""
        return self.shapes[main_output(self.graph.output)].shape

    def tensor(self, name: str) -> Tensor:
        """A parameter, buffer or constant, by its key."""
        path, leaf = self._homes[name]
        owner = self._find(path)
        tensor = owner._parameters[leaf] if leaf in owner._parameters else owner._buffers[leaf]
        assert tensor is not None
        return tensor

    def tensors(self) -> dict[str, Tensor]:
        """Each of the graph's tensors once, sharing memory with the model."""
        return {name: self.tensor(name).detach() for name in self.graph.roles}

    def layers(self) -> dict[str, list[str]]:
        """The modules that hold parameters, in running order, each with its parameters' keys."""
        layers: dict[str, list[str]] = {}
        used = (ref for node in self.graph.nodes for ref in node.operands)
        for name in dict.fromkeys(ref.name for ref in used if isinstance(ref, Stored)):
            if self.graph.roles[name] == "parameter":
                layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
        return layers

    def module_at(self, path: str) -> nn.Module:
        """As `get_submodule`, which a child called `layers` or `card` would mislead."""
        return self._find(path.split("."))

    def layer_of(self, node: Node) -> str:
        """The name by which a user knows the layer that makes this call."""
        if node.name in self.lifted:
            return self.lifted[node.name]
        if isinstance(weight := node.args.get("weight"), Stored):
            return weight.name.removesuffix(".weight")
        return node.scope or node.name

    def _call_layer(self, env: Interpreter, node: Node) -> Any:
        return call_layer(self.module_at(self.lifted[node.name]), env[node.operand])

    def _find(self, path: list[str]) -> nn.Module:
        # Through `_modules`, since a user's child may be called `card`, `layers` or `save`.
        module: Any = self
        for part in path:
            module = module._modules[part]
        return module

    def _assemble(self, layers: dict[str, nn.Module], tensors: Mapping[str, Tensor]) -> None:
        """Grow the module tree in `state_dict` order, and put each tensor in its place."""

        def grow(path: list[str]) -> nn.Module:
            module: Any = self
            for depth, part in enumerate(path, 1):
                if part not in module._modules:
                    name = ".".join(path[:depth])
                    module._modules[part] = layers[name] if name in layers else Holder(name)
                module = module._modules[part]
            return module

        held = {
            name: nn.Parameter(tensors[name], tensors[name].is_floating_point())
            if role == "parameter"
            else tensors[name]
            for name, role in self.graph.roles.items()
        }
        for key, (path, leaf) in self._homes.items():
            name = self.graph.aliases.get(key, key)
            owner, role = grow(path), self.graph.roles[name]
            # A layer made its own placeholder, perhaps in the other table.
            (owner._buffers if role == "parameter" else owner._parameters).pop(leaf, None)
            (owner._parameters if role == "parameter" else owner._buffers)[leaf] = held[name]  # type: ignore[assignment]
            if role == "constant":
                owner._non_persistent_buffers_set.add(leaf)
        for name, layer in layers.items():
            grow(name.split("."))
            counter = layer._buffers.get("num_batches_tracked")
            if counter is not None and counter.is_meta:
                layer._buffers["num_batches_tracked"] = torch.tensor(0)
                layer._non_persistent_buffers_set.add("num_batches_tracked")


def _split(key: str) -> tuple[list[str], str]:
    *path, leaf = key.split(".")
    return path, leaf
