"""Between layers' widths, which users and plans state, and groups' sizes, which pruning sets."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import Bounds as Ranges
from scipy.optimize import LinearConstraint, milp

from secateur.channels.analysis import Channels
from secateur.channels.costs import Counts, occurrences
from secateur.channels.labels import Axis
from secateur.channels.scope import Bounds
from secateur.spec.errors import InvalidRequestError
from secateur.spec.patterns import assign, literal
from secateur.spec.pruning import Widths


class WidthTable:
    """Each layer's width as a linear function of the groups' sizes."""

    def __init__(self, channels: Channels) -> None:
        axes = _named_axes(channels)
        self._bounds = Bounds.of(channels)
        holds = occurrences(channels, list(axes.values())).toarray()  # (layers, groups)
        self._holds = dict(zip(axes, holds, strict=True))
        self._fixed = {n: len(axes[n]) - row @ self._bounds.full for n, row in self._holds.items()}

    def widths(self, counts: Counts) -> Widths:
        """The widths of the layers that these sizes narrow, such that `counts` gives them back."""
        shrunk = counts < self._bounds.full
        narrowed = {name: row for name, row in self._holds.items() if row[shrunk].any()}
        totals: Widths = {
            literal(name): int(self._fixed[name] + row @ counts) for name, row in narrowed.items()
        }
        if (self.counts(totals) == counts).all():
            return totals
        parts = {
            literal(name): tuple((row * counts)[row > 0].tolist()) for name, row in narrowed.items()
        }
        return totals | {name: each for name, each in parts.items() if len(each) > 1}

    def counts(self, widths: Widths) -> Counts:
        """Groups that no named layer writes stay whole. Where there is a choice, all lose alike."""
        asked = assign(self._holds, widths, "widths")
        if (counts := self._solve(asked)) is not None:
            return counts
        taken = {}
        for name, width in asked.items():
            taken[name] = width
            if self._solve(taken) is None:
                break
        raise InvalidRequestError(f"widths: {name} cannot have {width}; {self._why(name, taken)}")

    def _solve(self, asked: Mapping[str, int | tuple[int, ...]]) -> Counts | None:
        bounds, rows, sums = self._bounds, [], []
        for name, width in asked.items():
            row = self._holds[name]
            if isinstance(width, int):
                rows.append(row)
                sums.append(width - self._fixed[name])
            elif len(width) == np.count_nonzero(row):
                rows += list(np.diag(row)[row > 0])
                sums += width
            else:
                return None
        if not rows:
            return bounds.full.copy()
        # Unknowns: each group's size in steps, and the least share that any group keeps.
        holds, most = np.array(rows) * bounds.step, bounds.full // bounds.step
        least = np.where(holds.any(0), -(-bounds.floor // bounds.step), most)
        share = np.arange(len(most) + 1) == len(most)
        solved = milp(
            -1.0 * share,
            integrality=~share,
            bounds=Ranges([*least, 0], [*most, 1]),
            constraints=[
                LinearConstraint(np.column_stack([holds, np.zeros(len(rows))]), sums, sums),
                LinearConstraint(np.column_stack([np.eye(len(most)), -most]), lb=0),
            ],
        )
        return solved.x[:-1].round().astype(np.int64) * bounds.step if solved.success else None

    def _why(self, name: str, asked: Mapping[str, int | tuple[int, ...]]) -> str:
        row, bounds = self._holds[name], self._bounds
        if not row.any():
            return f"its {self._fixed[name]} channels cannot be cut, and an `analyze` step says why"
        if self._solve({name: asked[name]}) is not None:
            other = next(n for n in asked if n != name and (self._holds[n] * row).any())
            return f"it shares channels with {other}, which is to have {asked[other]}"
        least, most = (self._fixed[name] + row @ counts for counts in (bounds.floor, bounds.full))
        step = np.gcd.reduce(row * bounds.step)
        groups = int(np.count_nonzero(row))
        return f"give {least} to {most} in steps of {step}" + f", or {groups} parts" * (groups > 1)


def _named_axes(channels: Channels) -> dict[str, Axis]:
    """Each layer's outputs. A group that no layer writes goes by a tensor that holds it."""
    named = {reader.layer: reader.outputs for reader in channels.readers}
    unnamed = occurrences(channels, list(named.values())).sum(0) == 0
    for key, axes in channels.stored.items() if unnamed.any() else ():
        for axis in axes:
            if (held := occurrences(channels, [axis]).toarray()[0] > 0)[unnamed].any():
                named[key], unnamed = axis, unnamed & ~held
                break
    return named
