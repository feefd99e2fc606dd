"""The steps `resize`, `drop_blocks` and `merge_tokens`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import torch

from secateur.context import Context
from secateur.cost.macs import count_macs, count_params
from secateur.data.batch import Batch
from secateur.evaluation.probe import Probe
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.prune import blocks, resolution, tokens
from secateur.prune.encoder import Encoder, find_encoder
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import Sides
from secateur.prune.stranded_norms import match_moments
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct
from secateur.reconstruct.temperature import fit_temperature
from secateur.spec.base import StepSpec
from secateur.spec.errors import BudgetError, InvalidRequestError
from secateur.spec.patterns import literal, matches, select
from secateur.spec.structure import DropBlocks, MergeTokens, Resize, StructureResult

_PROBE_SAMPLES = 32  # enough to fit one number, or to tell a repair that harms


@torch.no_grad()
def resize(model: Model, step: Resize, context: Context) -> tuple[Model, StructureResult]:
    with _refusing(step):
        full = resolution.image_size(model)
        crop = _sides(step.crop or full, full, "crop")
        size = _sides(step.size, crop, "size")
        if crop != full and not resolution.may_crop(model):
            raise InapplicableError("its outputs say where things are, so it cannot be cropped")
        smaller = resolution.lower_resolution(model, size, crop)
    done = ["cropped to {}x{}".format(*crop)] * (crop != full)
    done += ["resized to {}x{}".format(*size)] * (crop != size or not done)
    change = "images of {}x{} are ".format(*full) + " and ".join(done)
    return _finish(_tempered(smaller, model, context), model, step, change)


@torch.no_grad()
def drop_blocks(model: Model, step: DropBlocks, context: Context) -> tuple[Model, StructureResult]:
    dropped = named_blocks(model, step.blocks)
    result = bare = deepcopy(blocks.drop_blocks(model, dropped))
    match_moments(bare, model, blocks.merged_norms(model, dropped), _few_batches(model, context))
    if probe := _probe(context):
        repaired, calibration = deepcopy(bare), Calibration.of(model, context, step.images)
        reconstruct(repaired, model, Correspondence(), calibration, step.passes, context.reporter)
        # With few samples for its width, a fit can lose more than it repairs.
        theirs = probe.reference(model)
        result = min(repaired, bare, key=lambda m: probe.divergence(probe.outputs(m), theirs))
    return _finish(result, model, step, f"dropped {', '.join(block.name for block in dropped)}")


@torch.no_grad()
def merge_tokens(
    model: Model, step: MergeTokens, context: Context
) -> tuple[Model, StructureResult]:
    with _refusing(step):
        encoder = find_encoder(model)
        schedule = _schedule(encoder, step.keep)
        merging = tokens.merge_tokens(model, encoder, schedule)
    change = "the last layer computes only the tokens that are read"
    if (left := min(filter(None, schedule), default=encoder.patches)) < encoder.patches:
        change = f"{encoder.patches} tokens are merged down to {left}, some after each attention"
    return _finish(_tempered(merging, model, context), model, step, change)


def named_blocks(model: Model, patterns: Sequence[str]) -> list[blocks.Block]:
    """The residual branches that hold a layer which matches, in running order."""
    if not (found := blocks.find_blocks(model)):
        raise InvalidRequestError("drop_blocks: the model has no residual branch; use `prune`")
    named = set(select((name for block in found for name in block.layers), patterns, "blocks"))
    return [block for block in found if named.intersection(block.layers)]


def block_pattern(block: blocks.Block, everything: Sequence[blocks.Block]) -> str:
    """The shortest pattern that names this block and no other."""
    others = [layer for other in everything if other is not block for layer in other.layers]
    patterns = [literal(name) for name in (block.name, *block.layers)]
    alone = (p for p in patterns if not any(map(partial(matches, pattern=p), others)))
    return next(alone, patterns[0])


def _sides(asked: int | Sides, within: Sides, field: str) -> Sides:
    if isinstance(asked, int):
        asked = round(within[0] * asked / min(within)), round(within[1] * asked / min(within))
    if asked[0] > within[0] or asked[1] > within[1]:
        raise InvalidRequestError(
            "{}: {}x{} is more than the image's {}x{}; ask for less".format(field, *asked, *within)
        )
    return asked


def _schedule(encoder: Encoder, keep: float | tuple[int, ...]) -> tokens.Schedule:
    if isinstance(keep, tuple):
        if len(keep) != len(encoder.attentions):
            raise InvalidRequestError(
                f"keep: give a count for each of the {len(encoder.attentions)} attentions, or the "
                "share of the work to keep"
            )
        if keep != (nearest := tokens.reachable(encoder, keep)):
            raise InvalidRequestError(
                f"keep: the model cannot merge its tokens so; the nearest is {list(nearest)}"
            )
        return keep
    shares = {each: tokens.merged_share(encoder, each) for each in tokens.schedules(encoder)}
    if keep < min(shares.values()):
        raise BudgetError(
            f"keep: {keep:g} is out of reach; the smallest reachable is {min(shares.values()):g}"
        )
    return max((each for each in shares if shares[each] <= keep), key=shares.__getitem__)


@contextmanager
def _refusing(step: Resize | MergeTokens) -> Iterator[None]:
    try:
        yield
    except InapplicableError as reason:
        raise InvalidRequestError(
            f"{step.type}: {reason}; `compress` finds the cuts that suit a model"
        ) from None


def _probe(context: Context) -> Probe | None:
    if context.feed is None or not context.feed.trainable:
        return None
    return Probe(context.feed.holdout.subset(_PROBE_SAMPLES, context.seed), context)


def _few_batches(model: Model, context: Context) -> Iterator[Batch]:
    """Training samples on the CPU, or with none, random inputs."""
    if context.feed and context.feed.trainable:
        yield from context.feed.train.subset(2 * _PROBE_SAMPLES, context.seed).batches(8)
    else:
        yield Batch.of(model.card, examples(model.card, 8), None)


def _tempered(model: Model, reference: Model, context: Context) -> Model:
    return fit_temperature(model, reference, probe) if (probe := _probe(context)) else model


def _finish(
    made: Model, model: Model, step: StepSpec, change: str
) -> tuple[Model, StructureResult]:
    counts = {"macs": count_macs, "params": count_params}
    remaining = {unit: count(made) / max(1, count(model)) for unit, count in counts.items()}
    return deepcopy(made), StructureResult(
        type=dict(step)["type"], change=change, remaining=remaining
    )
