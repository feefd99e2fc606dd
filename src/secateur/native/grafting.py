"""Putting a cut model's layers and tensors into a copy of the module that it came from."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

from torch import Tensor, nn

from secateur.formats.weights import listing
from secateur.model.editing import was_added
from secateur.model.graph import Node, Value
from secateur.model.layers import layer_spec
from secateur.model.module import Model
from secateur.native.stand_ins import reshaping_zeros, stand_in
from secateur.native.survey import LayerSurvey
from secateur.spec.errors import MismatchError

_LAYER_SIZES = {
    *("in_channels", "out_channels", "groups", "in_features", "out_features"),
    *("num_features", "num_channels", "num_groups", "normalized_shape", "num_parameters"),
}


class Graft:
    """Changes `module` in place."""

    def __init__(
        self, model: Model, module: nn.Module, source: nn.Module, survey: LayerSurvey
    ) -> None:
        self.model, self.module = model, module
        self.modules = dict(module.named_modules(remove_duplicate=False))
        """By the paths that the model knows them by, wherever they are now."""
        self.weights: dict[str, Tensor] = {}
        """The module's new tensors, by the model's keys."""
        self.factors: dict[str, str] = {}
        """For each factor of a decomposed layer, that layer."""
        self.dropped: list[str] = []
        self.resizes = [node for node in model.graph.nodes if was_added(node)]
        self._put_sizes()
        self._put_layers(survey)
        self._put_tensors()
        self._put_stand_ins(source, survey)
        self._put_resizes()

    def _put_sizes(self) -> None:
        """Of torch's layers, and of subclasses that compute their weight before the same call."""
        for node in self.model.graph.nodes:
            layer = self.modules.get(self.model.lifted.get(node.name, node.scope))
            spec = layer_spec(node, self.model.shapes)
            if spec and (node.name in self.model.lifted or isinstance(layer, spec.kind)):
                for name in spec.options.keys() & _LAYER_SIZES:
                    if hasattr(layer, name):
                        setattr(layer, name, spec.options[name])

    def _put_layers(self, survey: LayerSurvey) -> None:
        """Factors, and a plain layer for one whose weight was computed and is now stored."""
        own = set(self.modules)
        for name, path in self.model.lifted.items():
            if path not in own or path in self.factors:
                continue
            chain = [path]
            node = self.model.graph.by_name[name]
            while (earlier := self._layer_before(node)) and self.model.layer_of(earlier) not in own:
                chain.insert(0, self.model.layer_of(node := earlier))
            if len(chain) > 1:
                self.factors |= dict.fromkeys(chain, path)
                self._replace(path, _sequence(*map(self._plain, chain)))
            elif path in survey.computed and not self.model.graph.aliases.get(f"{path}.weight"):
                self._replace(path, self._plain(path))

    def _layer_before(self, node: Node) -> Node | None:
        earlier = self.model.graph.by_name.get(getattr(node.operand, "name", ""))
        is_layer = earlier and earlier.name in self.model.lifted and earlier.kind == node.kind
        return earlier if is_layer and "weight" in node.args else None

    def _plain(self, path: str) -> nn.Module:
        """A copy of the model's own layer, frozen if the module's was."""
        layer, old = deepcopy(self.model.module_at(path)), self.modules.get(path)
        old = old if old is not None else self.modules[self.factors[path]]
        self.modules[path] = layer.requires_grad_(any(p.requires_grad for p in old.parameters()))
        return layer

    def _put_tensors(self) -> None:
        graph, homeless = self.model.graph, []
        for key in (*graph.roles, *graph.aliases):
            name, (path, _, leaf) = graph.aliases.get(key, key), key.rpartition(".")
            old, new = getattr(self.modules.get(path), leaf, None), self.model.tensor(name)
            if isinstance(old, Tensor) and _could_become(old, new):
                if name not in self.weights:
                    self.weights[name] = _like(old, new)
                setattr(self.modules[path], leaf, self.weights[name])
            elif graph.roles[name] != "constant":  # the forward makes those itself
                homeless.append(key)
        if homeless:
            raise MismatchError(
                f"{type(self.module).__name__} has no place for {listing(homeless)}; give the "
                "module that the model was captured from. If that is the one, `decompose` split a "
                "weight that is in no layer of its own, so add that to the step's `exclude`"
            )

    def _put_stand_ins(self, source: nn.Module, survey: LayerSurvey) -> None:
        gone = [*survey.computed & {*self.model.lifted.values()}, *self.factors]
        for path, call in survey.dropped.items():
            if any(path.startswith(f"{outer}.") for outer in (*gone, *self.dropped)):
                continue
            if (new := stand_in(source.get_submodule(path), call)) is not None:
                self._replace(path, new)
                self.modules[path] = new
                self.dropped.append(path)
        reshaping = (path for path in self.dropped if survey.dropped[path].reshapes)
        for block, path in {path.rpartition(".")[0]: path for path in reshaping}.items():
            if ends := self._projection(block):
                zeros = nn.Sequential(self.modules[path], reshaping_zeros(*ends))
                self._replace(path, zeros)

    def _projection(self, block: str) -> tuple[Sequence[int], Sequence[int]] | None:
        """The shapes of the maps into and out of what is left of a block, if they differ."""
        left = [n for n in self.model.graph.nodes if f"{n.scope}.".startswith(f"{block}.")]
        if not left:
            return None
        ends = self.model.shapes[[left[0].operand, Value(left[-1].name)]]
        given, wanted = (getattr(end, "shape", ()) for end in ends)
        return (given, wanted) if len(given) == len(wanted) == 4 and given != wanted else None

    def _put_resizes(self) -> None:
        """A crop and a resize go before the first layer, and a resize back behind the last."""
        graph, lifted = self.model.graph, self.model.lifted
        before, images = [], {Value(name) for name in graph.inputs}
        for node in self.resizes:
            if node.operand in images:
                images.add(Value(node.name))
                before.append(self._resizing_layer(node))
            elif node.kind == "upsample_bilinear2d" and node.operand.name in lifted:
                self._wrap(lifted[node.operand.name], after=(self._resizing_layer(node),))
        if before:
            self._wrap(next(iter(lifted.values())), before=tuple(before))

    def _resizing_layer(self, node: Node) -> nn.Module:
        if node.kind != "slice":
            return nn.Upsample(tuple(node["output_size"]), mode="bilinear")
        length = self.model.shapes[node.operand].shape[node["dim"]]
        margins = -node["start"], node["end"] - length  # a negative padding crops
        return nn.ZeroPad2d((*margins, 0, 0) if node["dim"] == 3 else (0, 0, *margins))

    def _wrap(
        self, path: str, before: tuple[nn.Module, ...] = (), after: tuple[nn.Module, ...] = ()
    ) -> None:
        path = self.factors.get(path, path)
        self._replace(path, _sequence(*before, self.module.get_submodule(path), *after))

    def _replace(self, path: str, new: nn.Module) -> None:
        """Wherever the old module is held. The user's hooks move to the new one."""
        old = self.module.get_submodule(path)
        for table, hooks in vars(old).items():
            if table.startswith(("_forward_", "_backward_")) and isinstance(hooks, dict):
                # Pruning and weight norm are hooks too, and end with the weight that they made.
                kept = (each for each in hooks.items() if not _is_torchs(each[1]))
                vars(new)[table], vars(old)[table] = OrderedDict(kept), OrderedDict()
        new._is_full_backward_hook = old._is_full_backward_hook
        for parent in [*self.module.modules()]:
            parent._modules.update({k: new for k, held in parent._modules.items() if held is old})


def _is_torchs(hook: object) -> bool:
    return type(hook).__module__.startswith("torch.nn.utils")


def _sequence(*layers: nn.Module) -> nn.Sequential:
    """It answers for the layer that it replaces, whose widths or `weight.dtype` code asks for."""
    sequence = nn.Sequential(*layers)
    weighted = [layer for layer in layers if hasattr(layer, "weight")]
    for layer, side in ((weighted[0], "in"), (weighted[-1], "out")):
        sizes = vars(layer).keys() & {f"{side}_channels", f"{side}_features"}
        vars(sequence).update({name: getattr(layer, name) for name in sizes})
    vars(sequence)["weight"] = weighted[-1].weight  # not registered, so not in a `state_dict`
    return sequence


def _could_become(old: Tensor, new: Tensor) -> bool:
    return old.ndim == new.ndim and all(n <= o for o, n in zip(old.shape, new.shape, strict=True))


def _like(old: Tensor, new: Tensor) -> Tensor:
    values = new.detach().clone()
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
