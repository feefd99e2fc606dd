"""The `decompose` step: choose ranks, factorise, and refit on data."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from math import ceil

import numpy as np
import torch

from secateur.channels.analysis import analyse
from secateur.channels.profiler import Profiler
from secateur.channels.weighted_layers import WeightedLayer
from secateur.context import Context
from secateur.cost.budgets import BudgetCheck, BudgetSearch, Shares
from secateur.cost.file_size import size_as_params
from secateur.cost.fitting import CostModel, Floats
from secateur.cost.macs import count_macs, count_params
from secateur.decompose.factoring import factorise
from secateur.decompose.forms import FactorableLayer, substitute
from secateur.decompose.ranks import MACS, PARAMS, Choice, CostLimit, RankOptions, saves
from secateur.decompose.whitening import Whitening, measure_whitening
from secateur.memory import reusing_memory
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct
from secateur.span import Span
from secateur.spec.base import Plan
from secateur.spec.decomposition import Decompose, DecomposeResult, Factored
from secateur.spec.errors import BudgetError, InvalidRequestError
from secateur.spec.patterns import assign, literal, select
from secateur.spec.pruning import Budget
from secateur.spec.speed import Comparison, Metric

Ranks = Mapping[FactorableLayer, tuple[int, ...]]

_COUNTED = {"macs": (MACS, count_macs), "params": (PARAMS, count_params)}


@torch.no_grad()
def decompose(model: Model, step: Decompose, context: Context) -> tuple[Model, DecomposeResult]:
    decomposer = Decomposer(model, step, context)
    costs: list[Comparison] = []
    if step.budget is None:
        decomposed = decomposer.apply(decomposer.named_ranks())
    else:
        budget = size_as_params(model, step.budget, adds_layers=True)
        step = step.model_copy(update={"budget": budget})
        decomposed, costs = RankPlanner(decomposer, step, context).run()
    whole = {
        layer.name: "the budget holds without it" for layer in decomposer.layers if step.budget
    }
    whole |= decomposer.whole
    for layer in decomposer.done:
        whole.pop(layer.layer, None)
    return decomposed, DecomposeResult(
        remaining={
            unit: count(decomposed) / count(model) if count(model) else 1.0
            for unit, (_, count) in _COUNTED.items()
        },
        costs=tuple(costs),
        layers=tuple(decomposer.done),
        whole=whole,
        plan=plan_of(step, {layer.layer: layer.ranks for layer in decomposer.done}),
    )


def plan_of(step: Decompose, ranks: Mapping[str, tuple[int, ...]]) -> Plan:
    """The step that factors just these layers, at these ranks."""
    named = {literal(name): each if len(each) > 1 else each[0] for name, each in ranks.items()}
    unscoped = {"budget": None, "align": None, "include": None, "exclude": ()}
    return (step.plain(ranks=named, **unscoped),) if named else ()


class Decomposer:
    """Decomposes one model, at whatever ranks are asked of it, from one set of statistics."""

    def __init__(self, model: Model, step: Decompose, context: Context) -> None:
        self.model, self._step, self._context = model, step, context
        self._channels = analyse(model)
        names = [reader.layer for reader in self._channels.readers]
        chosen = set(names if step.include is None else select(names, step.include, "include"))
        chosen -= set(select(names, step.exclude, "exclude"))
        chosen &= set(assign(names, step.ranks, "ranks") if step.ranks else names)
        self.layers: list[FactorableLayer] = []
        self.whole: dict[str, str] = {}
        self.done: list[Factored] = []
        for reader in (r for r in self._channels.readers if r.layer in chosen):
            if reason := _obstacle(model, reader):
                self.whole[reader.layer] = reason
            else:
                self.layers.append(FactorableLayer.of(model, reader, step.method))

    def named_ranks(self) -> Ranks:
        given = assign((r.layer for r in self._channels.readers), self._step.ranks or {}, "ranks")
        ranks = {}
        for layer in self.layers:
            asked = (rank,) if isinstance(rank := given[layer.name], int) else rank
            asked = (asked[0], asked[-1]) if layer.method == "tucker" else (min(asked),)
            ranks[layer] = tuple(map(min, asked, layer.most))
            if not saves(layer, ranks[layer]):
                self.whole[layer.name] = f"its factors at rank {ranks.pop(layer)} would cost more"
        for name, reason in self.whole.items():
            self._context.reporter.warn(f"{name} is left whole because {reason}")
        if not self.layers:
            raise InvalidRequestError("ranks: none of these layers can be decomposed; name others")
        return ranks

    @cached_property
    def whitening(self) -> dict[FactorableLayer, Whitening]:
        if self._calibration is None:
            return {layer: Whitening.plain(self.weight(layer)) for layer in self.layers}
        progress = Span(self._context.reporter, "calibrating", 0, 0.3).report
        calibration, cache = self._calibration, self._context.cache
        key = "whitening", self.model, len(calibration)
        kept: dict[str, Whitening] = cache.find(key) or {}  # by node
        if missing := [layer for layer in self.layers if layer.reader.node.name not in kept]:
            with reusing_memory():
                found = measure_whitening(self.model, missing, calibration, progress)
            kept |= {layer.reader.node.name: each for layer, each in found.items()}
            cache.put(key, kept)
        return {layer: kept[layer.reader.node.name] for layer in self.layers}

    def weight(self, layer: FactorableLayer) -> torch.Tensor:
        return self.model.tensor(layer.reader.weight.name).detach()

    def whitened(self) -> Iterator[torch.Tensor]:
        """Each layer's weight, in the coordinates where its error is the harm that it does."""
        return (self.whitening[layer].apply(self.weight(layer)) for layer in self.layers)

    def apply(self, ranks: Ranks) -> Model:
        reporter, factored, errors = self._context.reporter, {}, {}
        for layer, rank in ranks.items():
            weights, errors[layer] = factorise(
                layer, self.weight(layer), self.whitening[layer], rank, self._context.seed
            )
            factored[layer] = rank, weights
            Span(reporter, "factorising", 0.3, 0.5).report(len(factored) / len(ranks))
        model = substitute(self.model, factored)
        self.done = [_describe(model, layer, ranks[layer], errors[layer]) for layer in ranks]
        if ranks and self._calibration:
            span = Span(reporter, "repairing", 0.5, 1)
            reconstruct(
                model, self.model, Correspondence(), self._calibration, self._step.passes, span
            )
        return model

    @cached_property
    def _calibration(self) -> Calibration | None:
        feed = self._context.feed
        if feed is None or not feed.trainable:
            self._context.reporter.warn("with no training images, the factors are not refitted")
            return None
        return Calibration.of(self.model, self._context, self._step.images)


class RankPlanner:
    """Plans ranks for a budget, and for a `BudgetSearch` where it has to be measured."""

    def __init__(self, decomposer: Decomposer, step: Decompose, context: Context) -> None:
        assert step.budget
        model, profiler = decomposer.model, Profiler(decomposer.model, context)
        self._decomposer, self._budget = decomposer, step.budget
        align = profiler.align(step.align, measured=bool(step.budget.metrics))
        self._options = RankOptions(decomposer.layers, align)
        self._check = BudgetCheck(
            model, step.budget, context.bench, context.reporter, profiler.supplied
        )
        # A profile knows nothing of factors. The usual prices do, since the loop corrects them.
        prices = {m: profiler.supplied.get(m) or CostModel() for m in step.budget.metrics}
        self._changes = {m: self._options.changes(p) / (p(model) or 1) for m, p in prices.items()}
        self._counted = [self._limit(unit, step.budget) for unit in step.budget.counted]

    def run(self) -> tuple[Model, list[Comparison]]:
        if not self._budget.metrics:
            return self.build(self.plan({})), []
        _, model, costs = BudgetSearch(self, self._check).run()
        return model, costs

    def plan(self, aims: Shares) -> Choice:
        return self._options.choose(self._limits(aims), self._losses)

    def cheapest(self) -> Choice:
        return self._options.choose(self._limits(dict.fromkeys(self._changes, 0.0)), None)

    def estimate(self, plan: Choice, metric: Metric) -> float:
        return 1 + self._changes[metric][plan].sum()

    def sketch(self, plan: Choice) -> Model:
        return sketch_factors(self._decomposer.model, self._options.ranks(plan))

    def build(self, plan: Choice) -> Model:
        return self._decomposer.apply(self._options.ranks(plan))

    @cached_property
    def _losses(self) -> Floats:
        return self._options.losses(self._decomposer.whitened())

    def _limits(self, aims: Shares) -> list[CostLimit]:
        return [*self._counted, *(CostLimit(self._changes[m], aim) for m, aim in aims.items())]

    def _limit(self, unit: str, budget: Budget) -> CostLimit:
        (prices, count), most = _COUNTED[unit], budget.counted[unit]
        changes = self._options.changes(prices) / max(1, count(self._decomposer.model))
        least = 1 + changes[self._options.choose([CostLimit(changes, 0)], None)].sum()
        if least > most:
            raise BudgetError(
                f"budget.{unit}: {most:g} is out of reach; the smallest reachable is "
                f"{ceil(least * 1e4) / 1e4:g}. Ask for at least that, or prune as well"
            )
        return CostLimit(changes, most, priority=1e3)  # a count is exact, where an aim may give


def sketch_factors(model: Model, ranks: Ranks) -> Model:
    """A model with factors of these ranks and random weights, to be timed."""
    random = torch.Generator().manual_seed(0)

    def filler(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=random) / np.prod(shape[1:]) ** 0.5

    factored = {
        layer: (rank, [filler(layer.weight_shape(factor)) for factor in layer.factors(rank)])
        for layer, rank in ranks.items()
    }
    return substitute(model, factored)


def _obstacle(model: Model, reader: WeightedLayer) -> str | None:
    graph, weight = model.graph, reader.weight
    if reader.groups > 1:
        return "it is a grouped convolution"
    if reader.transposed:
        return "it is a transposed convolution" if reader.convolves else "it is a bare product"
    if not isinstance(weight, Stored) or not graph.is_activation(reader.source):
        return "it computes a weight, or its weight is computed"
    if graph.uses[weight] > 1 or weight.name in graph.aliases.values():
        return "its weight is shared"
    return None


def _describe(
    model: Model, layer: FactorableLayer, ranks: tuple[int, ...], error: float
) -> Factored:
    end = model.graph.nodes.index(model.graph.by_name[layer.reader.node.name]) + 1
    calls = model.graph.nodes[end - len(layer.factors(ranks)) : end]
    names = tuple(map(model.layer_of, calls))
    return Factored(layer=layer.name, method=layer.method, ranks=ranks, factors=names, error=error)
