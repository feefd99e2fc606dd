"""MACs and parameters as polynomials in the groups' widths, to price a cut without making it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from secateur.channels.analysis import Channels
from secateur.channels.labels import Axis
from secateur.cost.macs import RECURRENT, node_macs, recurrent_tensors

Counts = NDArray[np.int64]
"""For each group, how many of its units stay."""


class Cost:
    """A cost by group widths. Each term is a dense cost times the kept share of some axes."""

    def __init__(self, channels: Channels, terms: Iterable[tuple[float, Sequence[Axis]]]) -> None:
        self.terms = listed = list(terms)
        self._dense = np.array([cost for cost, _ in listed], float)  # (terms,)
        self._full = np.array([group.size for group in channels.groups], np.int64)
        self._term = np.repeat(np.arange(len(listed)), [len(axes) for _, axes in listed])
        factors = [axis for _, axes in listed for axis in axes]
        lengths = np.array([len(axis) for axis in factors]).reshape(-1, 1)
        self._share = (occurrences(channels, factors) / lengths).tocsr()  # (factors, groups)
        self._share_by_group = self._share.T.tocsr()

    @property
    def dense(self) -> float:
        return float(self._dense.sum())

    def __call__(self, counts: Counts) -> float:
        return float(self._evaluate(counts)[0].round().sum())

    def share(self, counts: Counts) -> float:
        return self(counts) / self.dense if self.dense else 1.0

    def savings(self, counts: Counts) -> NDArray[np.float64]:
        """For each group, what one unit fewer would save."""
        terms, shares = self._evaluate(counts)
        return self._share_by_group @ (terms[self._term] / shares)

    def _evaluate(self, counts: Counts) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        shares = 1 - self._share @ (self._full - counts)
        terms = self._dense.copy()
        np.multiply.at(terms, self._term, shares)
        return terms, shares


def occurrences(channels: Channels, axes: Sequence[Axis]) -> sparse.csr_array:
    """(axes, groups): how many indices of each axis one unit of each group holds."""
    group_of = np.full(channels.count, -1)  # set only for one unit of each: the rest are alike
    group_of[[group.flat[0] for group in channels.groups]] = np.arange(len(channels.groups))
    columns = group_of[channels.unit[np.concatenate([np.empty(0, np.int64), *axes])]]
    rows = np.repeat(np.arange(len(axes)), [len(axis) for axis in axes])
    hit = columns >= 0
    entries = (np.ones(hit.sum(), np.int64), (rows[hit], columns[hit]))
    return sparse.csr_array(entries, shape=(len(axes), len(channels.groups)))


def costs(channels: Channels) -> dict[str, Cost]:
    """The MACs and parameter costs, keyed by the name that a budget uses."""
    model = channels.model
    macs = [term for item in node_macs(model).items() for term in _terms(channels, *item)]
    params = [
        (model.tensor(name).numel(), axes)
        for name, axes in channels.stored.items()
        if model.graph.roles[name] == "parameter"
    ]
    return {"macs": Cost(channels, macs), "params": Cost(channels, params)}


def _terms(channels: Channels, name: str, macs: int) -> list[tuple[float, Sequence[Axis]]]:
    """A node's MACs by what they grow with. Each matrix of a recurrent layer has its own axes."""
    node = channels.model.graph.by_name[name]
    if node.kind not in RECURRENT or name not in channels.work:
        return [(macs, channels.work.get(name, ()))]
    tensors = (channels.stored[ref.name] for ref in recurrent_tensors(node))
    matrices = [(len(axes[0]) * len(axes[1]), axes) for axes in tensors if len(axes) == 2]
    steps = macs / sum(size for size, _ in matrices)
    return [(steps * size, axes) for size, axes in matrices]
