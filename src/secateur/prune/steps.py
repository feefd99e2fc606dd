"""The `prune` step."""

from functools import partial

from secateur.context import Context
from secateur.model.module import Model
from secateur.profiling.sizes import size_as_params
from secateur.prune.ecc import prune_by_ecc
from secateur.prune.measured import CutPlanner
from secateur.prune.pruner import Pruner, budget_limits
from secateur.spec.pruning import Prune, PruneResult


def prune(model: Model, step: Prune, context: Context) -> tuple[Model, PruneResult]:
    if step.budget:
        step = step.model_copy(update={"budget": size_as_params(model, step.budget)})
    if step.method == "ecc":
        return prune_by_ecc(model, step, context)
    pruner = Pruner(model, step, context)
    if step.budget and step.budget.metrics:
        cut, pruned, costs = CutPlanner(pruner, step.budget, context).search().run()
        result = pruner.describe(cut.removed, cut.channels)
        return pruned, result.model_copy(update={"costs": tuple(costs)})
    removed = pruner.choose(partial(budget_limits, step.budget.counted if step.budget else None))
    pruner.forget_statistics()
    return pruner.apply(removed), pruner.describe(removed)
