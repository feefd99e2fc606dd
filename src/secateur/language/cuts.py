"""Smaller decoders: fewer layers, narrower MLPs, fewer groups of heads.

GGUF's architectures and the configs of `transformers` state each width once, so every layer keeps
as many units. Which ones is decided for each layer.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from secateur.language.context import LanguageContext
from secateur.language.corpus import Passage
from secateur.language.families import EMBEDDING, DecoderShape
from secateur.language.forward import ATTENTION, BRANCHES, DecoderLayer, Sublayer, embed
from secateur.language.model import LanguageModel
from secateur.language.reconstruction import LayerEdit, Reconstruction
from secateur.language.rounding import Hessian
from secateur.model.products import gram
from secateur.spec.errors import InvalidRequestError

_ROUNDS = 8  # in which units are removed; what is left is scored again after each
_RANKING_PASSAGES = 8


@dataclass(frozen=True)
class DecoderCut:
    """What stays."""

    layers: tuple[int, ...]
    mlp_width: int
    groups: int

    @classmethod
    def nothing(cls, shape: DecoderShape) -> "DecoderCut":
        return cls(tuple(range(shape.layers)), shape.mlp_width, shape.groups)

    def of(self, shape: DecoderShape) -> DecoderShape:
        """Raises where no runtime would load it."""
        if self.groups != shape.groups and not shape.family.cuts_heads:
            raise InvalidRequestError(
                f"the attention of {shape.config.model_type} must be as wide as the model; narrow "
                "its MLPs, or drop layers"
            )
        if [shape.kinds[index] for index in self.layers] != shape.kinds[: len(self.layers)]:
            raise InvalidRequestError(
                "its layers take turns at sliding and full attention, and those that stay must "
                "too; drop whole turns"
            )
        try:
            return shape.resized(list(self.layers), self.mlp_width, self.groups)
        except Exception as error:  # a config's validators have errors of their own
            reason = " ".join(str(error).split())
            raise InvalidRequestError(
                f"transformers has no such shape ({reason:.300}); take other widths"
            ) from None

    def units(self, branch: Sublayer, shape: DecoderShape) -> tuple[int, int]:
        """The branch's units, before and after."""
        return (
            (shape.groups, self.groups)
            if branch is ATTENTION
            else (shape.mlp_width, self.mlp_width)
        )


def cut_down(
    model: LanguageModel, cut: DecoderCut, passages: Sequence[Passage], context: LanguageContext
) -> LanguageModel:
    """With the least useful units gone, and the rest refitted."""
    edit = _Narrowing(model.architecture, cut, model.weights[EMBEDDING].dtype)
    layers = context.once(
        "layers", lambda: Reconstruction(model, passages, context).run(edit, cut.layers)
    )
    return _assembled(model, cut, layers)


def outline(model: LanguageModel, cut: DecoderCut) -> LanguageModel:
    """The same shapes at once, to be measured: the first units stay, and nothing is refitted."""
    layers = []
    for index in cut.layers:
        layers.append(weights := _layer_weights(model, index))
        for branch in BRANCHES:
            before, after = cut.units(branch, model.architecture)
            _keep_units(weights, branch, torch.arange(after), before)
    return _assembled(model, cut, layers)


def idle_layers(
    model: LanguageModel, passages: Sequence[Passage], device: torch.device
) -> list[int]:
    """By how little each turns the hidden state (ShortGPT; Men et al., 2024), the idlest first."""
    states, turns = (
        [embed(model, each.ids[None], device) for each in passages[:_RANKING_PASSAGES]],
        [],
    )
    for index in range(model.architecture.layers):
        before, states = states, list(map(DecoderLayer(model, index, device), states))
        turns.append(-torch.cosine_similarity(torch.cat(before, 1), torch.cat(states, 1), 2).mean())
    return torch.stack(turns).argsort(stable=True).tolist()


@dataclass
class _Narrowing(LayerEdit):
    shape: DecoderShape
    cut: DecoderCut
    dtype: torch.dtype

    def touches(self, index: int) -> bool:
        narrows = any(len({*self.cut.units(branch, self.shape)}) > 1 for branch in BRANCHES)
        return narrows or self.cut.layers[: index + 1] != tuple(range(index + 1))

    def narrow(
        self, layer: DecoderLayer, branch: Sublayer, mixed: Iterable[Tensor]
    ) -> Tensor | None:
        before, after = self.cut.units(branch, self.shape)
        if before == after:
            return None
        weight = layer.weights[f"{branch.writer}.weight"]
        products, tokens = weight.new_zeros(weight.shape[1], weight.shape[1]), 0
        for (x,) in mixed:
            gram(x, into=products)
            tokens += len(x)
        units = _most_useful(weight, Hessian.of(products, tokens), before, after)
        _keep_units(layer.weights, branch, units, before)
        return _channels(units, weight.shape[1] // before)

    def settle(self, layer: DecoderLayer, name: str, weight: Tensor, hessian: Hessian) -> None:
        layer.weights[name] = weight.to(self.dtype).float()

    def saved(self, layer: DecoderLayer) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", self.dtype) for name, tensor in layer.weights.items()}

    def restore(self, layer: DecoderLayer, saved: dict[str, Tensor]) -> None:
        layer.weights |= {name: tensor.to(layer.weights[name]) for name, tensor in saved.items()}


def _most_useful(weight: Tensor, hessian: Hessian, count: int, wanted: int) -> Tensor:
    """The units whose loss the others could least make up for (Optimal Brain Surgeon)."""
    size, units = weight.shape[1] // count, torch.arange(count, device=weight.device)
    inverse = torch.cholesky_inverse(hessian.factor)[hessian.places[:, None], hessian.places]
    step = -((wanted - count) // _ROUNDS)
    while len(units) > wanted:
        columns = weight.T.reshape(len(units), size, -1)
        own = inverse.view(len(units), size, len(units), size).diagonal(0, 0, 2).permute(2, 0, 1)
        ranked = (torch.linalg.solve(own, columns) * columns).sum((1, 2)).argsort(stable=True)
        going = min(step, len(units) - wanted)
        staying = ranked[going:].sort().values
        go, stay = _channels(ranked[:going], size), _channels(staying, size)
        stand_ins = torch.linalg.solve(inverse[go[:, None], go], inverse[go[:, None], stay])
        weight = weight[:, stay] - weight[:, go] @ stand_ins
        inverse = inverse[stay[:, None], stay] - inverse[stay[:, None], go] @ stand_ins
        units = units[staying]
    return units


def _channels(units: Tensor, size: int) -> Tensor:
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()


def _keep_units(weights: dict[str, Tensor], branch: Sublayer, units: Tensor, count: int) -> None:
    if len(units) == count:
        return
    for name, tensor in weights.items():
        if name.partition(".")[0] in branch.readers:
            weights[name] = tensor[_channels(units, len(tensor) // count)]
        elif name == f"{branch.writer}.weight":
            weights[name] = tensor[:, _channels(units, tensor.shape[1] // count)]


def _layer_weights(model: LanguageModel, index: int) -> dict[str, Tensor]:
    prefix = f"blk.{index}."
    return {n.removeprefix(prefix): t for n, t in model.weights.items() if n.startswith(prefix)}


def _assembled(
    model: LanguageModel, cut: DecoderCut, layers: Sequence[Mapping[str, Tensor]]
) -> LanguageModel:
    weights = {
        name: tensor for name, tensor in model.weights.items() if not name.startswith("blk.")
    }
    for place, (index, changed) in enumerate(zip(cut.layers, layers, strict=True)):
        weights |= {
            f"blk.{place}.{n}": t for n, t in (changed or _layer_weights(model, index)).items()
        }
    return replace(model, architecture=cut.of(model.architecture), weights=weights, rounded={})
