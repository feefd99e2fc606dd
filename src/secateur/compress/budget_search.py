"""The search for the most accurate model within a budget.

The user's model has learnt its training images by heart, so accuracy on a holdout of them says
little. Candidates are ranked by how far their outputs are from its own, on augmented ones.
"""

from collections.abc import Callable
from math import sqrt

from secateur.compress.candidates import CandidateBuilder, Draft, Entry
from secateur.cost.macs import count_macs, count_params
from secateur.evaluation.holdout import Holdout, merit
from secateur.model.module import Model
from secateur.profiling.budgets import Search
from secateur.prune.measured import Cut, CutPlanner
from secateur.quantize.int8 import as_delivered
from secateur.quantize.quantizer import Quantizer, sketch_int8
from secateur.span import Span
from secateur.spec.errors import BudgetError
from secateur.spec.pruning import Budget

_UNTRAINED_TIME = 0.5


class Int8Planner(CutPlanner):
    """Plans a cut whose int8 file meets the budget."""

    def search(self) -> Search[Cut]:
        gauge = self.gauge()
        return Search(
            self, gauge, {r.metric: r.ratio for r in gauge.read(sketch_int8(gauge.before))}
        )

    def sketch(self, plan: Cut) -> Model:
        return sketch_int8(super().sketch(plan))

    def build(self, plan: Cut) -> Model:
        return Quantizer(super().build(plan), self._context).convert()


class BudgetSearch:
    def __init__(self, builder: CandidateBuilder, budget: Budget) -> None:
        self._builder, self._budget = builder, budget
        self._holdout = Holdout(builder.context, guide=builder.dense, augment=True)
        self._ranked: list[tuple[float, Entry]] = []
        self._refusals: list[BudgetError] = []
        self._planner = CutPlanner(builder.pruner, budget, builder.context)
        self._gauge = self._planner.gauge()
        self._gauge.reporter = builder.reporter  # what it has to say holds for the result too

    @property
    def best(self) -> Entry:
        return max(self._ranked, key=lambda pair: pair[0])[1]

    def search(self) -> None:
        builder, budget = self._builder, self._budget
        builder.enter(Draft(builder.dense))
        routes: list[Callable[[], Draft | None]] = []
        routes += [self._prune_and_quantize] * (builder.may_quantize and bool(budget.metrics))
        routes += [self._prune, *[self._prune_and_decompose] * builder.step.decompose]
        for route in routes:
            if self._ranked and builder.deadline.spent > _UNTRAINED_TIME:
                break
            try:
                self._consider(route())
            except BudgetError as refusal:
                self._refusals.append(refusal)
        if not self._ranked:
            raise self._refusals[0]
        self._distill(self.best)

    def _prune_and_quantize(self) -> Draft:
        builder = self._builder
        cut, model, _ = Int8Planner(builder.pruner, self._budget, builder.context).search().run()
        return Draft(model, ("prune",) * bool(cut.removed.any()) + ("quantize",))

    def _prune(self) -> Draft:
        if self._budget.metrics:
            cut, model, _ = self._planner.search().run()
        else:
            model = self._planner.build(cut := self._planner.plan({}))
        return Draft(model, ("prune",) * bool(cut.removed.any()))

    def _prune_and_decompose(self) -> Draft | None:
        """Each method goes half of the way, where it does the least harm."""
        builder, dense = self._builder, self._builder.dense
        limits = {r.metric: min(1.0, self._gauge.ceiling(r)) for r in self._gauge.read(dense)}
        shares = self._budget.counted | {str(metric): share for metric, share in limits.items()}
        halfway = Budget.parse({unit: sqrt(share) for unit, share in shares.items()})
        planner = CutPlanner(builder.pruner, halfway, builder.context)
        try:
            plan = planner.plan({metric: sqrt(share) for metric, share in limits.items()})
            draft = Draft(planner.build(plan), ("prune",) * bool(plan.removed.any()))
        except BudgetError:
            draft = Draft(dense)  # too little of it can be pruned
        left = {str(r.metric): r.ratio for r in self._gauge.read(draft.model)}
        for unit, count in (("macs", count_macs), ("params", count_params)):
            left[unit] = max(1, count(draft.model)) / max(1, count(dense))
        rest = {unit: min(1.0, share / left[unit]) for unit, share in shares.items()}
        return builder.decomposed(draft, Budget.parse(rest))

    def _distill(self, entry: Entry) -> None:
        recipe = entry.candidate.recipe
        floats = tuple(step for step in recipe if step != "quantize")
        if floats and (draft := self._builder.distilled(Draft(entry.model, floats), 0.8)):
            draft.model.int8 = None
            self._consider(draft if floats == recipe else self._builder.quantized(draft))

    def _consider(self, draft: Draft | None) -> None:
        if draft is None:
            return
        builder = self._builder
        entry = builder.enter(draft)
        review = self._holdout.review(
            as_delivered(draft.model), 0, Span(builder.deadline, "judging")
        )
        if self._gauge.holds(readings := self._gauge.read(draft.model)):
            self._ranked.append((merit(review) if review else 0.0, entry))
            builder.deadline.binding = True
        else:
            self._refusals.append(self._gauge.refuse(readings))
