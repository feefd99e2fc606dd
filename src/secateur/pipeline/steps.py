"""The table of steps: what runs each, and what checks it beforehand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from secateur.channels.columns import column_norms
from secateur.channels.folding import fold_weights
from secateur.channels.profiler import profile
from secateur.channels.scope import analyse_scope
from secateur.compress.step import check_compress, compress
from secateur.condense.step import check_condense, condense
from secateur.context import Context
from secateur.decompose.decomposer import decompose
from secateur.evaluation.measures import evaluate
from secateur.model.module import Model
from secateur.prune.inventory import analyze
from secateur.prune.masks import mask
from secateur.prune.projection import column_counts, project
from secateur.prune.steps import prune
from secateur.prune.structure import drop_blocks, merge_tokens, named_blocks, resize
from secateur.quantize.quantizer import quantize
from secateur.spec.base import StepSpec
from secateur.spec.models import UNNORMALISED
from secateur.spec.patterns import select
from secateur.spec.projection import Project
from secateur.spec.pruning import Scope
from secateur.train.steps import distill, train


@dataclass(frozen=True)
class Method:
    run: Callable[[Model, Any, Context], tuple[Any, Any]]
    """From a model and the step's options, to a new model (or condensed images) and a result."""
    check_names: Callable[[Model, Any], object] | None = None
    """Refuses layer names that the model lacks."""
    check: Callable[[Any, Context], object] | None = None
    """Refuses whatever else is bound to fail."""


def _check_scope(model: Model, step: Scope) -> None:
    if step.include or step.exclude:
        analyse_scope(model, step)


def _check_patterns(model: Model, step: StepSpec) -> None:
    for field in ("include", "exclude", "ranks", "spare"):
        select(model.layers(), getattr(step, field, None) or (), field)


def _check_columns(model: Model, step: Project) -> None:
    column_counts({name: len(norms) for name, norms in column_norms(model).items()}, step)


def run_step(model: Model, step: StepSpec, context: Context) -> tuple[Any, Any]:
    """What a step makes, and its result. A job and a search both build by this."""
    if step.compresses and context.feed:  # a computed weight cannot be refitted
        model = fold_weights(model, context.reporter.warn)
    made, result = STEPS[dict(step)["type"]].run(model, step, context)
    if step.changes_model and isinstance(made, Model):
        untrained = model.card.weights == "random" and not step.learns
        # One that has relearnt takes the pixels as they were given.
        notes = [note for note in made.card.notes if note != UNNORMALISED or not step.relearns]
        weights = "random" if untrained else "derived"
        made.card = made.card.model_copy(update={"weights": weights, "notes": tuple(notes)})
    return made, result


STEPS: dict[str, Method] = {
    "evaluate": Method(evaluate, check=lambda step, c: step.split and c.data.split(step.split)),
    "analyze": Method(analyze, _check_scope),
    "prune": Method(prune, _check_scope),
    "project": Method(project, _check_columns),
    "mask": Method(mask, _check_patterns),
    "train": Method(train),
    "distill": Method(distill),
    "profile": Method(profile),
    "decompose": Method(decompose, _check_patterns),
    "resize": Method(resize),
    "drop_blocks": Method(drop_blocks, lambda model, step: named_blocks(model, step.blocks)),
    "merge_tokens": Method(merge_tokens),
    "quantize": Method(quantize, _check_patterns),
    "compress": Method(partial(compress, run_step=run_step), _check_scope, check_compress),
    "condense": Method(condense, check=lambda step, c: check_condense(step, c.data.dataset)),
}
