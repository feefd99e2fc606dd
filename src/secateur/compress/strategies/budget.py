"""The search for the most accurate model within a budget.

The user's model may know its training samples by heart, so accuracy on them says little, and
trials are ranked by their divergence from it. The simple tricks come first. Then the mixes
that promise more are built, each other kind of cut joins in turn, and the best is refined and
distilled.
"""

from collections.abc import Iterator
from functools import cached_property
from math import inf

from secateur.compress.strategies.base import MIXING_COST, WORTHWHILE, Move, Strategy, is_repaired
from secateur.spec.trials import CutKind, Design, Rounding, Trial

_RUINED, _NEGLIGIBLE = 0.06, 0.003  # expected drops
_BRIEF_SECONDS = 60  # of running over, which any loss that is not negligible is worth
_CROPS = (0.6, 1.0)
_CROP_COST = 0.1  # of the divergence. A crop must be clearly better, since it hides the edges
_MORE_MISTAKES = 1.15


class WithinBudget(Strategy):
    def ranking(self) -> list[Trial]:
        """By divergence. That can fall while answers get worse, so a trial that clearly changes
        more answers than a simple trick does comes after all others."""
        held = [
            trial for trial in self.trials if self._holds(trial) and self.problem.is_judged(trial)
        ]
        least = min((t.expected_drop for t in held if _is_trick(t.design)), default=inf)
        most = _MORE_MISTAKES * least + _NEGLIGIBLE
        return sorted(held, key=lambda trial: (trial.expected_drop > most, _harm(trial)))

    def _ideas(self, left: float) -> Iterator[Move]:
        if self.best and not self.best.divergence:  # the input, or a cut that loses nothing
            return
        yield from self._inherited()
        yield from self._tricks()
        uncut = self.best and not self.best.design.levels and self.best.design.rounding != "int4"
        if self.best and uncut and self.best.expected_drop < _NEGLIGIBLE:
            return  # eight bits or more are all that it takes
        for exploration in self._explorations():
            yield from self._mixes() if self.best else ()
            yield exploration
        yield from self._mixes()
        if (best := self.best) is None:  # the surrogate cannot tell if the deepest cuts will do
            levels = {kind: ladder[-1] for kind, ladder in self._ladders.items()}
            yield Move(Design(levels=levels, land=bool(levels), rounding=self._rounding), True)
            return
        # A refinement starts afresh from the cuts, and a recovery from the best of those.
        start = next((trial for trial in self.ranking() if not trial.design.recovery), best)
        if is_repaired(start.design) and not start.design.refined:
            yield Move(self._again(start, refined=True), reserve=min(left / 2, self._for_recovery))
        yield from self._recovery(start, 0.9 * left)

    def _inherited(self) -> Iterator[Move]:
        """An earlier search's trials that may beat the best, once they are judged for this one."""
        waiting = (t for t in self.trials if self._holds(t) and not self.problem.is_judged(t))
        for trial in sorted(waiting, key=_harm):
            if _harm(trial) < (_harm(self.best) if self.best else inf):
                yield Move(self._again(trial), essential=self.best is None)

    def _tricks(self) -> Iterator[Move]:
        """What a user might do in one line. The search runs over, sooner than lose much to them."""
        designs = [Design(rounding=rounding) for rounding in self.problem.roundings]
        for kind in ("resolution", "tokens", "channels"):
            if kind in self.kinds:
                designs.append(self._landed(kind))
        for design in designs:
            drop = self.best.expected_drop if self.best else inf
            brief = drop > _NEGLIGIBLE and self._estimate(design) < _BRIEF_SECONDS
            yield Move(design, essential=brief or drop > _RUINED)

    def _explorations(self) -> Iterator[Move]:
        """A first trial of each other kind, at about the depth that it would have in a mix."""
        if self.problem.may_crop and "resolution" in self._surrogate.kinds:
            for crop in _CROPS:
                design = self._landed("resolution").model_copy(update={"crop": crop})
                yield Move(design, reserve=self._for_recovery)
        for kind in (kind for kind in self.kinds if kind not in self._surrogate.kinds):
            if all(self._saves(t) for t in self.trials if [*t.design.levels] == [kind]):
                level = max(self._aim**0.5, self.log.ladders.get(kind, [0])[-1] ** 0.5)
                design = Design(levels={kind: level})
                yield Move(design, essential=self.best is None, reserve=self._for_recovery)

    def _mixes(self) -> Iterator[Move]:
        """Those that promise less divergence than any trial had before it was improved."""
        surrogate = self._surrogate

        def promise(design: Design) -> float:
            return surrogate.divergence(design) * MIXING_COST ** (len(design.levels) - 1)

        def unimproved(trial: Trial) -> float:
            hasty = trial.design.model_copy(update={"refined": False})
            return _harm(trial) * surrogate.divergence(hasty) / surrogate.divergence(trial.design)

        raw = [t for t in self.ranking() if not t.design.recovery]
        bar = min((unimproved(t) if t.design.refined else _harm(t) for t in raw), default=inf)
        designs = [
            design
            for rounding in dict.fromkeys([None, self._fastest_rounding])
            for design in surrogate.within(
                self.problem.limits, Design(land=True, rounding=rounding)
            )
            if design.levels.keys() <= {*self.kinds}
        ]
        for design in sorted(designs, key=promise):
            if promise(design) * WORTHWHILE < bar and not self._was_tried(self._as_trick(design)):
                beats_recovery = promise(design) < bar * surrogate.recovery
                reserve = 0 if beats_recovery else self._for_recovery
                yield Move(design, essential=self.best is None, reserve=reserve)

    def _landed(self, kind: CutKind) -> Design:
        return self._as_trick(Design(levels={kind: self._aim}, land=True, rounding=self._rounding))

    def _as_trick(self, design: Design) -> Design:
        refined = self.problem.refines and "channels" in design.levels
        return design.model_copy(update={"plain": True, "refined": refined})

    @cached_property
    def _fastest_rounding(self) -> Rounding | None:
        """Of those that are worth having, the one that comes nearest to the budget by itself."""
        alone = filter(None, map(self._alone, self.problem.roundings))
        nearest = min(filter(self._saves, alone), key=self.problem.excess, default=None)
        return nearest.design.rounding if nearest else None

    @property
    def _rounding(self) -> Rounding | None:
        """For cuts to build on. None where it meets the budget with no cut."""
        alone = self._fastest_rounding and self._alone(self._fastest_rounding)
        return self._fastest_rounding if alone and self.problem.excess(alone) > 1 else None

    @property
    def _aim(self) -> float:
        """The share that the cuts have to leave."""
        start = (self._rounding and self._alone(self._rounding)) or self.trials[0]
        return min(1 / self.problem.excess(start), 0.99)

    @property
    def _ladders(self) -> dict[CutKind, tuple[float, ...]]:
        return {kind: self.log.ladders[kind] for kind in self.kinds if kind in self.log.ladders}

    def _saves(self, trial: Trial) -> bool:
        """Whether it is any cheaper, in a unit that the input model has too much of."""
        limits = self.problem.limits
        return any(trial.shares[unit] * WORTHWHILE < 1 for unit in limits if limits[unit] < 1)

    def _holds(self, trial: Trial) -> bool:
        return (
            trial.divergence is not None and self.problem.excess(trial) <= 1 and self.allows(trial)
        )


def _harm(trial: Trial) -> float:
    return (trial.divergence or 0.0) * (1 + _CROP_COST * trial.design.crop)


def _is_trick(design: Design) -> bool:
    return (design.plain or not design.levels) and not (design.recovery or design.crop)
