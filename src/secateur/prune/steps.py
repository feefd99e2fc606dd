"""The `prune` step."""

from functools import partial

from secateur.context import Context
from secateur.cost.file_size import size_as_params
from secateur.model.module import Model
from secateur.prune.ecc import prune_by_ecc
from secateur.prune.measured import CutPlanner
from secateur.prune.pruner import Pruner, budget_limits
from secateur.spec.pruning import Prune, PruneResult
from secateur.spec.speed import Comparison


def prune(model: Model, step: Prune, context: Context) -> tuple[Model, PruneResult]:
    if step.budget:
        step = step.model_copy(update={"budget": size_as_params(model, step.budget)})
    if step.method == "ecc":
        return prune_by_ecc(model, step, context)
    pruner, widths, costs = Pruner(model, step, context), step.widths, list[Comparison]()
    if step.budget and step.budget.metrics:
        planner = CutPlanner(pruner, step.budget, context)
        cut, pruned, costs = planner.search().run()
        widths = planner.widths(cut)
    else:
        if widths is None:
            limits = partial(budget_limits, step.budget.counted if step.budget else None)
            widths = pruner.widths(pruner.choose(limits))
        pruned = pruner.narrow(widths)
    # Which channels are dead is a fact of these weights, and no shape to hold others to.
    plan = None if step.method == "dead" else (step.plain(budget=None, align=None, widths=widths),)
    return pruned, pruner.describe(widths).model_copy(update={"costs": tuple(costs), "plan": plan})
