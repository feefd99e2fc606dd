"""What the log predicts of a design that has not been tried: its costs and its divergence.

Costs multiply from cut to cut. Each kind's divergence is a power of its depth, the logarithm of
what it takes away, and the kinds' divergences add up with some interference. The few numbers of
that law are fitted to all the trials at once, under priors that stand in until trials tell.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from secateur.spec.trials import REPAIRED, CutKind, Design, Rounding, Trial, TrialLog

Floats = NDArray[np.float64]

LOSSLESS = 1e-12
"""Stands for no divergence at all, as where only dead channels go, in ratios and logarithms."""

# Means and standard deviations. The last two are logarithms of factors on the divergence.
_PRIORS = {
    "power": (1.7, 0.5),
    "interference": (1.0, 0.15),
    "refined": (np.log(0.8), 0.15),
    "recovery": (np.log(0.55), 0.5),
}
_NOISE = 0.08  # of a trial's log divergence
_GRID = 40_000  # mixes that are compared for one set of kinds
_SLACK = 0.04  # of a log share
_MILDEST = 0.94  # in a mix, a milder cut is not worth its repair


class Surrogate:
    """Fitted to the trials that crop this much, or keep the resolution."""

    def __init__(self, log: TrialLog, crop: float = 0.0) -> None:
        self._log, self._crop = log, crop
        self._trials = [
            trial
            for trial in log.trials[1:]
            if trial.divergence is not None
            and ("resolution" not in trial.design.levels or trial.design.crop == crop)
        ]
        self.kinds = [
            k for k in get_args(CutKind) if any(k in t.design.levels for t in self._trials)
        ]
        """Those that have been built, and so can be predicted."""
        self._fit = self._fitted()

    @property
    def recovery(self) -> float:
        """The share of a divergence that distilling leaves."""
        return float(np.exp(self._fit["recovery"]))

    def divergence(self, design: Design) -> float:
        return float(self._divergence(self._fit, design, design.levels))

    def share(self, design: Design, unit: str) -> float:
        return float(np.exp(self._log_share(design.rounding, design.levels, unit)))

    def within(self, ceilings: Mapping[str, float], like: Design) -> list[Design]:
        """For each set of kinds that can meet the ceilings, its mix of least divergence."""
        designs = []
        for grid in self._grids():
            logs = [
                self._log_share(like.rounding, grid, u) - np.log(x) for u, x in ceilings.items()
            ]
            if (fits := (excess := np.max(logs, 0)) <= 0).any():
                *_, last = grid  # which will land between the grid's levels
                grid[last] = np.minimum(grid[last] * np.exp(-excess.clip(-_SLACK, 0)), 1)
                harms = np.where(fits, self._divergence(self._fit, like, grid), np.inf)
                designs.append(self._at(grid, harms.argmin(), like))
        return designs

    def fastest(self, divergence: float, least: float) -> list[Design]:
        """For each set of kinds that can keep to the divergence, its fastest mix in float.

        None has less than the `least` share of the latency.
        """
        designs, like = [], Design()
        for grid in self._grids():
            logs = self._log_share(None, grid, "latency")
            fits = (self._divergence(self._fit, like, grid) <= divergence) & (logs >= np.log(least))
            if fits.any():
                designs.append(self._at(grid, np.where(fits, logs, np.inf).argmin(), like))
        return designs

    def _at(self, grid: Mapping[CutKind, Floats], place: np.intp, like: Design) -> Design:
        levels = {kind: float(column[place]) for kind, column in grid.items()}
        crop = self._crop * ("resolution" in levels)
        return like.model_copy(update={"levels": levels, "crop": crop})

    def _grids(self) -> Iterable[dict[CutKind, Floats]]:
        """For each set of kinds, a column of levels for each: a row is one mix."""
        for count in range(1, len(self.kinds) + 1):
            for kinds in combinations(self.kinds, count):
                ladders = [np.array(self._log.ladders[kind]) for kind in kinds]
                ladders = [each[each <= (_MILDEST if count > 1 else 1)] for each in ladders]
                if all(map(len, ladders)):
                    axes = (_thinned(each, int(_GRID ** (1 / count))) for each in ladders)
                    yield dict(zip(kinds, map(np.ravel, np.meshgrid(*axes)), strict=True))

    def _log_share(
        self, rounding: Rounding | None, levels: Mapping[CutKind, Any], unit: str
    ) -> Any:
        """Between a kind's trials by interpolation, and beyond them in proportion."""
        total = 0.0
        for kind, level in levels.items():
            seen = sorted((_depth(t.design.levels[kind]), x) for t, x in self._stages(kind, unit))
            depths, logs = zip((0, 0), *(seen or [(1, -1)]), strict=True)
            beyond = np.maximum(1, _depth(level) / depths[-1])
            total = total + np.interp(_depth(level), depths, logs) * beyond
        rounded = [x for _, x in self._stages(rounding, unit)] if rounding else []
        return total + (rounded[-1] if rounded else 0)

    def _stages(self, kind: str, unit: str) -> Iterable[tuple[Trial, float]]:
        """Each trial with this stage, and the logarithm of the share that the stage left."""
        for trial in self._log.trials:
            before = 1.0
            for stage in trial.stages:
                if stage.kind == kind:
                    yield trial, np.log(max(stage.shares[unit], 1e-9) / before)
                before = max(stage.shares[unit], 1e-9)

    @staticmethod
    def _divergence(fit: Mapping[str, float], design: Design, levels: Mapping[CutKind, Any]) -> Any:
        power, total = fit["interference"], 0.0
        for kind, level in levels.items():
            log = fit[f"{kind} scale"] + fit[f"{kind} power"] * np.log(_depth(level))
            log += fit["refined"] * (design.refined and kind in REPAIRED)
            total = total + np.exp(log / power)
        cuts = total**power * np.exp(fit["recovery"] * bool(design.recovery))
        return cuts + np.exp(fit.get(f"{design.rounding} scale", -np.inf))

    def _fitted(self) -> dict[str, float]:
        logs = np.log([max(trial.divergence or 0.0, LOSSLESS) for trial in self._trials])
        usual = float(np.mean(logs)) if len(logs) else 0.0
        roundings = dict.fromkeys(t.design.rounding for t in self._trials if t.design.rounding)
        priors = {name: prior for name, prior in _PRIORS.items() if name != "power"}
        priors |= {f"{kind} power": _PRIORS["power"] for kind in self.kinds}
        priors |= {f"{kind} scale": (usual, 20) for kind in self.kinds}
        priors |= {f"{rounding} scale": (usual - 4, 3) for rounding in roundings}
        means, deviations = np.array([*priors.values()], float).T

        def residuals(values: Floats) -> Floats:
            fit = dict(zip(priors, values, strict=True))
            foreseen = [self._divergence(fit, t.design, t.design.levels) for t in self._trials]
            misses = np.log(np.maximum(foreseen, 1e-30)) - logs
            return np.concatenate([misses / _NOISE, (values - means) / deviations])

        lowest = [0.5 if name.endswith(("power", "interference")) else -np.inf for name in priors]
        solved = least_squares(residuals, means, bounds=(lowest, np.inf), ftol=1e-4)
        return dict(zip(priors, solved.x.tolist(), strict=True))


def _depth(level: Any) -> Any:
    return -np.log(np.clip(level, 1e-9, 1 - 1e-6))


def _thinned(levels: Sequence[float] | Floats, count: int) -> Floats:
    places = np.linspace(0, len(levels) - 1, min(count, len(levels))).round().astype(int)
    return np.asarray(levels)[places]
