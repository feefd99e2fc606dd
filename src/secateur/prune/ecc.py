"""Pruning by ECC (Yang, Zhu and Liu, 2019): train under `ecc_caps`, then cut the zeroed units."""

from dataclasses import replace

from secateur.context import Context
from secateur.model.module import Model
from secateur.prune.ecc_caps import WidthCaps
from secateur.prune.measured import Cut, CutPlanner
from secateur.prune.pruner import Pruner
from secateur.span import Span
from secateur.spec.pruning import Prune, PruneResult
from secateur.train.steps import fit, settled


def prune_by_ecc(model: Model, step: Prune, context: Context) -> tuple[Model, PruneResult]:
    assert step.budget and step.training
    budget, reporter = step.budget, context.reporter
    before, during, after = (
        replace(context, reporter=Span(reporter, "pruning", *bounds))
        for bounds in ((0, 0.05), (0.05, 0.95), (0.95, 1))
    )
    # Latency cannot be measured inside a training step. So a quick magnitude pruning first finds
    # the estimated cost that corresponds to the measured budget.
    scout = Pruner(model, step.model_copy(update={"method": "magnitude"}), before)
    planner = CutPlanner(scout, budget, before)
    found = planner.search().settle() if budget.metrics else None
    aims = {metric: planner.estimate(found, metric) for metric in budget.metrics} if found else {}
    limits = planner.limits(aims, scout.channels, scout.bounds)
    caps = WidthCaps(scout.channels, scout.bounds, limits)
    trained, training = fit(model, step.training, during, caps)

    pruner = Pruner(trained, step.model_copy(update={"align": scout.align}), after)
    planner = CutPlanner(pruner, budget, after)
    removed = pruner.choose(lambda *_: None)
    cut = Cut(pruner.channels, removed)
    pruned = planner.build(cut)
    check = planner.budget_check()
    costs = check.read(pruned) if budget.metrics else []
    counted = planner.limits({}, cut.channels, pruner.bounds)
    if not check.holds(costs) or any(limit.excess(cut.counts) > 0 for limit in counted):
        reporter.log("the trained widths are over the budget; cutting a little more, by refit")
        if budget.metrics:
            cut, pruned, costs = planner.search().run()
        else:
            pruned = planner.build(cut := planner.plan({}))
    result = pruner.describe(planner.widths(cut))
    plan = step.plain(epochs=None, align=scout.align, during=settled(step.training, training))
    return pruned, result.model_copy(
        update={"costs": tuple(costs), "training": training, "plan": (plan,)}
    )
