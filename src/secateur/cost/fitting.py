"""Fitting a latency or energy model to a few dozen measurements.

Like ECC's bilinear model (Yang, Zhu and Liu, 2019) it has a term for each product of widths, but
that is more terms than samples. So a rate is fitted for each kind of work first, and then a factor
for each term, with a prior of 1. Both are non-negative least squares on relative errors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from secateur.cost.work import USUAL_RATES, Work, itemise
from secateur.model.module import Model
from secateur.spec.base import Record

Floats = NDArray[np.float64]
Rows = NDArray[np.bool_]

_NOISE = 0.015  # of one sample, as a share of its cost
_KIND_PRIOR_STD = 2.0  # relative to the kind's usual rate
_TERM_PRIOR_STD = 0.3  # relative to the price that the rates give the term
_FOLDS = 8


class CostModel(Record):
    """A linear cost model over `Work` items. Unfitted, it has typical rates in arbitrary units."""

    rates: dict[str, float] = USUAL_RATES
    """The cost of one unit of each kind of work."""
    factors: dict[str, float] = {}  # noqa: RUF012
    """A multiplier on that rate, by `Work.name`."""

    def price(self, work: Work) -> float:
        return self.rates[work.kind] * self.factors.get(work.name, 1.0) * work.amount

    def __call__(self, model: Model) -> float:
        return sum(map(self.price, itemise(model)))


class CostSamples:
    """The regression data: one graph's work at several widths, and the measured cost of each."""

    def __init__(self, samples: Sequence[Iterable[Work]], costs: Sequence[float]) -> None:
        self.costs = np.array(costs)
        columns = defaultdict[tuple[str, str], Floats](lambda: np.zeros(len(costs)))
        for row, sample in enumerate(samples):
            for work in sample:
                columns[work.name, work.kind][row] += work.amount * USUAL_RATES[work.kind]
        self._names = [name for name, _ in columns]
        self._usual = np.stack([*columns.values()], axis=1)  # (samples, pieces)
        self._kinds = np.array([[kind == k for k in USUAL_RATES] for _, kind in columns], float)
        # Pieces that shrink alike in every sample make one term, such as a product of two widths.
        shares = (self._usual / self._usual.max(0).clip(min=1e-30)).round(6)
        _, self._term = np.unique(shares, axis=1, return_inverse=True)
        # Repeats of a sample share a fold, so that none leaks into its own prediction.
        self._fold = np.unique(shares, axis=0, return_inverse=True)[1] % _FOLDS

    @property
    def varied(self) -> bool:
        return bool(self._fold.any())

    def fit(self) -> CostModel:
        rates, factors = self._solve(np.ones(len(self.costs), bool))
        return CostModel(
            rates={k: u * r for (k, u), r in zip(USUAL_RATES.items(), rates, strict=True)},
            factors=dict(zip(self._names, factors, strict=True)),
        )

    def predict_unseen(self) -> Floats:
        """Cross-validated predictions: each cost by a fit that left its sample out."""

        def predict(rows: Rows) -> Floats:
            rates, factors = self._solve(rows)
            return self._usual @ (self._kinds @ rates * factors)

        return self._held_out(predict)

    def predict_from(self, macs: Sequence[int]) -> Floats:
        """The baseline: cross-validated predictions of a straight line in MACs."""
        line = np.stack([np.ones(len(macs)), np.array(macs) / max(*macs, 1)], axis=1)
        scaled = line / self.costs[:, None]
        return self._held_out(lambda rows: line @ nnls(scaled[rows], np.ones(rows.sum()))[0])

    def _solve(self, rows: Rows) -> tuple[Floats, Floats]:
        """Fit multipliers of the usual rates (kinds,), and then of each piece's price (pieces,)."""
        usual, costs = self._usual[rows], self.costs[rows]
        scale = np.median(costs / usual.sum(1))
        rates = scale * _corrections(scale * usual @ self._kinds, costs, _KIND_PRIOR_STD)
        by_term = np.zeros((self._term.max() + 1, len(costs)))
        np.add.at(by_term, self._term, (usual * (self._kinds @ rates)).T)
        return rates, _corrections(by_term.T, costs, _TERM_PRIOR_STD)[self._term]

    def _held_out(self, predict: Callable[[Rows], Floats]) -> Floats:
        predictions = np.zeros(len(self.costs))
        for fold in np.unique(self._fold):
            predictions[self._fold == fold] = predict(self._fold != fold)[self._fold == fold]
        return predictions


def _corrections(parts: Floats, costs: Floats, prior_std: float) -> Floats:
    """Fit a factor for each column so that rows sum to `costs`, with a prior of 1 ± `prior_std`."""
    pull = np.eye(parts.shape[1]) * _NOISE / prior_std
    system = np.vstack([parts / costs[:, None], pull])
    factors, _ = nnls(system, np.concatenate([np.ones(len(costs)), pull.diagonal()]))
    return factors.clip(min=0.02)  # no work is free, or nothing would be gained by cutting it
