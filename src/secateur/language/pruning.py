"""The steps `prune` and `drop_blocks` for a decoder."""

from bisect import bisect_left
from dataclasses import replace

from secateur.language.budgets import BudgetMeter
from secateur.language.context import LanguageContext
from secateur.language.cuts import DecoderCut, cut_down, outline
from secateur.language.families import DecoderShape
from secateur.language.forward import ATTENTION, MLP
from secateur.language.model import LanguageModel
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import assign, select
from secateur.spec.pruning import Budget, Prune, PruneResult, Width
from secateur.spec.structure import DropBlocks, StructureResult


def prune(
    model: LanguageModel, step: Prune, context: LanguageContext
) -> tuple[LanguageModel, PruneResult]:
    cut, align = stated_widths(model, step), alignment(model.architecture, step.align)
    if budget := step.budget:
        cut = replace(
            cut, mlp_width=context.once("width", lambda: _widest(model, budget, align, context))
        )
    made = model
    if cut != DecoderCut.nothing(model.architecture):
        made = cut_down(model, cut, context.corpus.calibration(step.images), context)
    sizes = (
        (n, len(model.weights[t]), len(made.weights[t])) for n, t in model.layer_names().items()
    )
    return made, PruneResult(
        plan=(prune_step(model, cut, step.images).plain(),),
        method="refit",
        remaining=_remaining(model, made),
        align=align if budget else 1,
        widths=tuple(Width(layer=n, before=was, after=now) for n, was, now in sizes if was != now),
        frozen=(),
    )


def drop_blocks(
    model: LanguageModel, step: DropBlocks, context: LanguageContext
) -> tuple[LanguageModel, StructureResult]:
    cut, count = stated_layers(model, step), model.architecture.layers
    made = cut_down(model, cut, context.corpus.calibration(step.images), context)
    change = f"Dropped {count - len(cut.layers)} of {count} layers"
    return made, StructureResult(
        type="drop_blocks", change=change, remaining=_remaining(model, made)
    )


def stated_widths(model: LanguageModel, step: Prune) -> DecoderCut:
    shape, names = model.architecture, model.layer_names()
    cut, asked = DecoderCut.nothing(shape), assign(names, step.widths or {}, "widths")
    for branch in (ATTENTION, MLP):
        count, found = cut.units(branch, shape)[0], {}
        for layer in [layer for layer in asked if names[layer].split(".")[-2] in branch.readers]:
            width, unit = asked.pop(layer), len(model.weights[names[layer]]) // count
            if not isinstance(width, int) or width % unit or not 0 < width <= unit * count:
                raise InvalidRequestError(
                    f"widths: give {layer} a multiple of {unit}, from {unit} to {unit * count}"
                )
            found[layer] = width // unit
        if found:
            reached = {names[layer].split(".")[1] for layer in found}
            if len(units := {*found.values()}) > 1 or len(reached) < shape.layers:
                raise InvalidRequestError(
                    f"widths: a decoder's layers must stay alike; give them one width, as in "
                    f'{{"{_pattern(shape, "ffn_up")}": {shape.mlp_width // 2}}}'
                )
            cut = replace(cut, **{"groups" if branch is ATTENTION else "mlp_width": units.pop()})  # type: ignore[arg-type]
    if fixed := [n for n, width in asked.items() if width != len(model.weights[names[n]])]:
        raise InvalidRequestError(
            f"widths: {fixed[0]} cannot be narrowed; name {_pattern(shape, 'ffn_up')} or the "
            "attention's queries, keys or values"
        )
    cut.of(shape)
    return cut


def stated_layers(model: LanguageModel, step: DropBlocks) -> DecoderCut:
    shape = model.architecture
    names = {layer: name for layer, name in model.layer_names().items() if name.startswith("blk.")}
    named = set(select(names, step.blocks, "blocks"))
    going = {names[layer].split(".")[1] for layer in named}
    if spared := [n for n in names if names[n].split(".")[1] in going and n not in named]:
        whole = shape.family.path(f"blk.{names[spared[0]].split('.')[1]}")
        raise InvalidRequestError(f"blocks: a decoder loses only whole layers; write {whole!r}")
    if len(going) == shape.layers:
        raise InvalidRequestError("blocks: they name every layer; leave at least one")
    cut = replace(
        DecoderCut.nothing(shape),
        layers=tuple(n for n in range(shape.layers) if str(n) not in going),
    )
    cut.of(shape)
    return cut


def prune_step(model: LanguageModel, cut: DecoderCut, images: int | None) -> Prune:
    """The step that gives the cut's widths."""
    shape = model.architecture
    widths = {_pattern(shape, "ffn_up"): cut.mlp_width}
    if cut.groups != shape.groups:
        widths[_pattern(shape, "attn_k")] = cut.groups * shape.head_size
    return Prune(widths=widths, images=images)


def drop_step(model: LanguageModel, cut: DecoderCut, images: int | None) -> DropBlocks:
    going = sorted({*range(model.architecture.layers)} - {*cut.layers})
    return DropBlocks(
        blocks=tuple(model.architecture.family.path(f"blk.{n}") for n in going), images=images
    )


def alignment(shape: DecoderShape, stated: int | str | None = None) -> int:
    """What an MLP's width stays a multiple of: 256 keeps the k-quants, and 32 the other types."""
    if isinstance(stated, int):
        return stated
    return next(
        n for n in (256, 32, 1) if (shape.mlp_width % n == 0 and shape.mlp_width >= 4 * n) or n == 1
    )


def _widest(model: LanguageModel, budget: Budget, align: int, context: LanguageContext) -> int:
    whole, meter = DecoderCut.nothing(model.architecture), BudgetMeter(budget, model, context)
    widths = [whole.mlp_width, *range((whole.mlp_width - 1) // align * align, 0, -align)]

    def narrowed(width: int) -> LanguageModel:
        return outline(model, replace(whole, mlp_width=width))

    place = bisect_left(widths, True, key=lambda width: meter.is_met(narrowed(width)))
    if place == len(widths):
        raise meter.refusal(narrowed(widths[-1]), "`compress` can also drop layers and quantise")
    return widths[place]


def _pattern(shape: DecoderShape, module: str) -> str:
    return f"*.{shape.family.modules[module]}"


def _remaining(model: LanguageModel, made: LanguageModel) -> dict[str, float]:
    return {"macs": made.macs / model.macs, "params": made.params / model.params}
