"""The `quantize` step for a decoder."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from secateur.language.allocation import TypeLimit, allocate, bytes_in
from secateur.language.context import LanguageContext
from secateur.language.decoder import Types
from secateur.language.forward import DecoderLayer
from secateur.language.grids import FLOAT, GRIDS, Rounded
from secateur.language.model import LanguageModel
from secateur.language.reconstruction import LayerEdit, Reconstruction
from secateur.language.rounding import Hessian, round_matrix
from secateur.language.sensitivity import expected_losses
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import assign, literal, select
from secateur.spec.quantization import Quantize, QuantizeResult
from secateur.spec.runtimes import Precision

PLAIN_TYPES: dict[Precision, str] = {"fp16": FLOAT, "int8": "Q8_0", "int4": "Q4_0"}
_FINE = (FLOAT, "Q8_0")
"""Types that lose too little to be worth calibrating."""
_HEAD_DAMPING = 0.3


def quantize(
    model: LanguageModel, step: Quantize, context: LanguageContext
) -> tuple[LanguageModel, QuantizeResult]:
    types = stated_types(model, step, context)
    if free := [name for name in model.matrices if name not in types]:
        if step.precision == "int4" and context.runtime.mixes_types:
            types |= context.once("types", lambda: _mixed(model, free, step, context.part(0, 0.2)))
            context = context.part(0.2, 1)
        types = plain_types(model, step.precision, context) | types
    blocks = context.once("blocks", lambda: _blocks(model, types, step.images, context))
    made = replace(
        model, rounded={name: Rounded(types[name], each) for name, each in blocks.items()}
    )
    layers = {layer: types[name] for layer, name in model.layer_names().items()}
    macs = model.multiplied
    return made, QuantizeResult(
        plan=(step_for(model, types, _count(step.images), context).plain(),),
        precision=step.precision,
        layers=len(blocks),
        int8_layers=[*types.values()].count("Q8_0"),
        float_layers=tuple(layer for layer, kind in layers.items() if kind == FLOAT),
        types=layers,
        macs_share=sum(macs[name] for name in blocks) / model.macs,
        expected_drop=None,
        float_bytes=context.runtime.size(model),
        int8_bytes=context.runtime.size(made),
    )


def stated_types(model: LanguageModel, step: Quantize, context: LanguageContext) -> dict[str, str]:
    """Those that the step's options fix, by tensor. It refuses what the target cannot load."""
    names, runtime = model.layer_names(), context.runtime
    if step.precision != "fp16" and {*plain_types(model, step.precision, context).values()} == {
        FLOAT
    }:
        raise InvalidRequestError(
            f"precision: {runtime.target.runtime} can quantise none of this model's layers; that "
            "takes rows of a multiple of 32 weights, and for GPT-2 the runtime llama.cpp"
        )
    spared = plain_types(model, "int8" if step.precision == "int4" else "fp16", context)
    types = {layer: spared[names[layer]] for layer in select(names, step.spare, "spare")}
    types |= dict.fromkeys(select(names, step.exclude, "exclude"), FLOAT)
    types |= assign(names, step.types, "types")
    for layer, kind in types.items():
        if kind not in (able := runtime.types_for(model, names[layer])):
            raise InvalidRequestError(
                f"types: in {runtime.target.runtime}, {layer} cannot be {kind}; choose from "
                f"{', '.join(able)}"
            )
    return {names[layer]: kind for layer, kind in types.items()}


def plain_types(
    model: LanguageModel, precision: Precision, context: LanguageContext
) -> dict[str, str]:
    """The precision's one type, wherever the target allows it."""
    kind, able = PLAIN_TYPES[precision], context.runtime.types_for
    return {name: kind if kind in able(model, name) else FLOAT for name in model.matrices}


def precision_for(types: Types) -> Precision:
    """The name for a mix of types. All that have fewer than eight bits count as `int4`."""
    kinds = {*types.values()}
    return "fp16" if kinds == {FLOAT} else "int8" if kinds <= {*_FINE} else "int4"


def step_for(
    model: LanguageModel, types: Types, images: int | None, context: LanguageContext
) -> Quantize:
    """The step that gives these types, with nothing left to choose."""
    sampled = {"images": images} if images else {}
    for precision in PLAIN_TYPES:
        chooses = precision == "int4" and context.runtime.mixes_types
        if not chooses and types == plain_types(model, precision, context):
            return Quantize(precision=precision, **sampled)
    stated = {literal(layer): types[name] for layer, name in model.layer_names().items()}
    return Quantize(precision=precision_for(types), types=stated, **sampled)


def _mixed(
    model: LanguageModel, free: list[str], step: Quantize, context: LanguageContext
) -> dict[str, str]:
    """The best types in the bytes of llama.cpp's own Q4_0, whose output has 6 bits or 8."""
    usual, cost = plain_types(model, "int4", context), bytes_in(model)
    able = context.runtime.types_for(model, model.head)
    usual[model.head] = next(kind for kind in ("Q6_K", "Q8_0", FLOAT) if kind in able)
    losses = expected_losses(model, context.corpus.calibration(_count(step.images)), context)
    limit = TypeLimit(cost, sum(cost(name, usual[name]) for name in free))
    return allocate({name: losses[name] for name in free}, [limit]) or {n: usual[n] for n in free}


def _count(images: int) -> int | None:
    """The default of `images` is for other models, whose samples are smaller."""
    return None if images == Quantize().images else images


@dataclass
class _Rounding(LayerEdit):
    types: Types
    blocks: dict[str, Tensor] = field(default_factory=dict)

    def settle(self, layer: DecoderLayer, name: str, weight: Tensor, hessian: Hessian) -> None:
        if grid := GRIDS.get(self.types[layer.prefix + name]):
            self.blocks[name] = round_matrix(weight, grid, hessian).blocks
            self.restore(layer, {name: self.blocks[name]})

    def saved(self, layer: DecoderLayer) -> dict[str, Tensor]:
        blocks, self.blocks = self.blocks, {}
        return blocks

    def restore(self, layer: DecoderLayer, saved: dict[str, Tensor]) -> None:
        for name, blocks in saved.items():
            rounded = Rounded(self.types[layer.prefix + name], blocks)
            layer.weights[name] = rounded.values().to(layer.weights[name].device)


def _blocks(
    model: LanguageModel, types: Types, images: int, context: LanguageContext
) -> dict[str, Tensor]:
    """The bytes of every matrix that is not left in float."""
    blocks = {}
    if any(kind not in _FINE for kind in types.values()):
        passages = context.corpus.calibration(_count(images))
        reconstruction = Reconstruction(model, passages, context.part(0, 0.95))
        layers = reconstruction.run(_Rounding(types), range(model.architecture.layers))
        blocks = {f"blk.{n}.{name}": b for n, each in enumerate(layers) for name, b in each.items()}
        if types[head := model.head] not in _FINE:
            products, tokens = reconstruction.final_products()
            # A tied matrix is also the embedding, in which no column makes up for another.
            products.diagonal().add_(_HEAD_DAMPING * products.diagonal().median())
            hessian = Hessian.of(products, tokens)
            blocks[head] = round_matrix(model.weights[head], GRIDS[types[head]], hessian).blocks
    for name, (_, columns) in model.matrices.items():
        if name not in blocks and types[name] != FLOAT:
            context.reporter.progress("rounding", len(blocks) / len(types))
            alike = torch.ones(columns, device=context.device)
            blocks[name] = round_matrix(model.weights[name], GRIDS[types[name]], alike).blocks
    return blocks
