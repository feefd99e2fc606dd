"""The search for the fastest model within a drop in score.

A drop is too noisy to steer by, so the search finds the divergence that the drop allows, and builds
the fastest mix of cuts for it. It then cuts deeper than that, and distils the difference away.
Cuts are tried in float, which is quicker, and only the best are rounded.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import inf

from secateur.compress.strategies.base import MIXING_COST, WORTHWHILE, Move, Strategy
from secateur.compress.surrogate import LOSSLESS
from secateur.spec.trials import CutKind, Design, Rounding, Score, Trial

_ORDER: tuple[CutKind, ...] = ("resolution", "tokens", "channels", "blocks", "ranks")
"""The quick kinds first, and then by how often they pay. Each is used up before the next."""
_FIRST_LEVEL = 0.6
_AIM = 0.85  # of the drop, which leaves room for the margin
_BOLDEST, _MOST_TIMID = 4.0, 1.5  # from the divergence of a trial that passed, to the next one's
_FURTHEST = 2.0  # times the speed of the best trial, beyond which no law is trusted
_NEAR_MISS = 1.3  # a recovery is tried where it is foreseen to miss by no more than this
_TIPPED = 2.5  # changed² / (wrong · lost): 2 to 2.5 for normal margins, 2.6 for DistilBERT
_SENSITIVE: Rounding = "int8 but the sensitive layers"


class WithinDrop(Strategy):
    def ranking(self) -> list[Trial]:
        return sorted(filter(self._passes, self.trials), key=_latency)

    def _ideas(self, left: float) -> Iterator[Move]:
        reserve = self._for_rounding
        # A recovery has nothing to win back until some cut has gone too far.
        cutting = reserve + self._for_recovery * (not all(map(self._passes, self._cut)))
        yield from self._roundings()
        yield from self._inherited(reserve)
        # Each factor rounds its own input, so a rounding takes back much of what factors gain.
        late = [kind for kind in self.kinds if kind == "ranks" and self._rounding]
        yield from self._cuts([kind for kind in _ORDER if kind not in late], cutting)
        if self.problem.first_recovery and self._surrogate.recovery * WORTHWHILE < 1:
            yield from self._recoveries(left - reserve, reserve)
        yield from self._cuts(late, reserve)
        yield from self._mixes(self._tolerable, _latency(self._floats[0]), reserve)
        yield from self._finishes()

    def _roundings(self) -> Iterator[Move]:
        """Each alone. Layers are spared only where all the others lose too much."""
        for rounding in self.problem.roundings:
            lossy = any(t.design.rounding and t.scored for t in self.trials) and not self._rounding
            if rounding != _SENSITIVE or lossy:
                yield Move(Design(rounding=rounding), essential=self.best is self.trials[0])

    def _inherited(self, reserve: float) -> Iterator[Move]:
        """An earlier search's trials that were not scored as this one scores."""
        waiting = [t for t in self.trials if t.divergence and not t.scored and self.allows(t)]
        for trial in sorted(waiting, key=lambda trial: trial.divergence or 0.0):
            likely = (trial.divergence or 0.0) <= self._tolerable or not self._cut
            rivals = self.ranking() if trial.design.rounding else self._floats
            if likely and _latency(trial) * WORTHWHILE < _latency(rivals[0]):
                yield Move(self._again(trial), reserve=reserve)

    def _cuts(self, kinds: Sequence[CutKind], reserve: float) -> Iterator[Move]:
        for kind in (kind for kind in kinds if kind in self.kinds):
            if not any(kind in trial.asked.levels for trial in self.trials):
                yield Move(Design(levels={kind: _FIRST_LEVEL}), reserve=reserve)
            yield from self._mixes(self._tolerable, _latency(self._floats[0]), reserve)

    def _mixes(self, divergence: float, to_beat: float, reserve: float) -> Iterator[Move]:
        surrogate = self._surrogate

        def promise(design: Design) -> float:
            return surrogate.share(design, "latency") * MIXING_COST ** (len(design.levels) - 1)

        least = _latency(self._floats[0]) / _FURTHEST
        for design in sorted(surrogate.fastest(divergence, least), key=promise):
            if promise(design) * WORTHWHILE >= to_beat or self._was_tried(design):
                return
            if design.levels.keys() <= {*self.kinds}:
                yield Move(design, reserve=reserve)

    def _recoveries(self, seconds: float, reserve: float) -> Iterator[Move]:
        """Cut as deep as a recovery can make up for, and distil the fastest such model."""
        reach, best = self._tolerable / self._surrogate.recovery, self._floats[0]
        cuts = [t for t in self._cut if not t.design.recovery and self.allows(t)]
        misses = [t for t in cuts if _latency(t) * WORTHWHILE < _latency(best)]
        near = [t for t in misses if (t.divergence or 0.0) <= _NEAR_MISS * reach]
        recovered = [trial.design.levels for trial in self.trials if trial.design.recovery]
        fresh = sorted((t for t in near if t.design.levels not in recovered), key=_latency)
        to_beat = _latency((fresh or [best])[0]) / WORTHWHILE
        yield from self._mixes(reach, to_beat, reserve + 0.7 * seconds)
        # Half of the time, so that another can go deeper or less deep, unless one has been tried.
        share = 0.9 if recovered else 0.55
        for trial in fresh[:1] + sorted(near, key=lambda trial: trial.divergence or 0.0):
            yield from self._recovery(trial, share * seconds)

    def _finishes(self) -> Iterator[Move]:
        """Round the fastest float trial that passes, and the next if that one then fails."""
        if rounding := self._rounding:
            assert self.best
            for trial in self._floats:
                design = self._again(trial, rounding=rounding.design.rounding)
                if _latency(trial) * _latency(rounding) * WORTHWHILE < _latency(self.best):
                    yield Move(design, essential=trial is self._floats[0])

    @cached_property
    def _rounding(self) -> Trial | None:
        """The fastest rounding that passes with no cut."""
        return next((t for t in self.ranking() if t.design.rounding and not t.design.levels), None)

    @property
    def _for_rounding(self) -> float:
        """The seconds for rounding the next float trial, and any cut that it may fall back on."""
        if self._rounding is None:
            return 0.0
        design = self._again(self._floats[0], rounding="int8", refined=False)
        return min(2, len(self._floats)) * self._estimate(design)

    @cached_property
    def _floats(self) -> list[Trial]:
        """The float trials that pass, the fastest first. The input model is one."""
        return [trial for trial in self.ranking() if not trial.design.rounding]

    @cached_property
    def _cut(self) -> list[Trial]:
        """The float trials that were cut and scored."""
        return [t for t in self.trials[1:] if t.scored and not t.design.rounding]

    @cached_property
    def _slope(self) -> float:
        """The drop for each unit of divergence, over all trials, which is less noisy than one's."""
        trials = self._cut or self.trials[1:]  # one answer that a rounding tips says nothing
        scored = [(t.divergence or 0.0, self._likely(t.scored)) for t in trials if t.scored]
        # Roots weigh the trials, so that one which is ruined does not speak for all.
        drops = sum(drop / harm**0.5 for harm, drop in scored if harm)
        return max(drops / (sum(harm**0.5 for harm, _ in scored) or inf), 0.0)

    @cached_property
    def _tolerable(self) -> float:
        """The divergence for the next cuts to cause: by the slope, within what trials show."""
        assert self.problem.max_drop is not None
        good = self._floats[0].divergence or LOSSLESS
        failed = (t.divergence or 0.0 for t in self._cut if not self._passes(t))
        bad = min((harm for harm in (*failed, self._ceiling) if harm > good), default=inf)
        slope = self._slope
        if bad == inf and (scored := self._floats[0].scored):
            # Until a trial has gone too far, its drop is taken at a standard error's discount.
            slope = max(0.0, self._likely(scored) - _standard_error(scored)) / good
        aim = _AIM * self.problem.max_drop / slope if slope else inf
        aim -= (self._rounding and self._rounding.divergence) or 0.0
        if bad == inf:
            return min(max(aim, _MOST_TIMID * good), _BOLDEST * good)
        least = max(good, bad / _BOLDEST**2)
        return min(max(aim, least**0.75 * bad**0.25), least**0.25 * bad**0.75)

    @property
    def _ceiling(self) -> float:
        return inf if self.log.ceiling is None else self.log.ceiling

    def _passes(self, trial: Trial) -> bool:
        """With a margin, since the fastest trial that passes is likely to have been lucky.

        The margin is a quarter of a standard error, and half of what the trend of all trials
        foresees beyond the trial's own drop.
        """
        limit, scored = self.problem.max_drop or 0.0, trial.scored
        refuted = trial is not self.trials[0] and (trial.divergence or 0.0) >= self._ceiling
        if scored is None or refuted or not self.allows(trial):
            return False
        luck = max(0.0, self._slope * (trial.divergence or 0.0) - scored.drop)
        margin = min(_standard_error(scored) / 4 + luck / 2, limit / 2)
        high = scored.interval[1] if self.problem.confident else -inf
        return max(scored.drop + margin, self._likely(scored), high) <= limit

    def _likely(self, scored: Score) -> float:
        """The drop, raised towards what so many changed answers usually cost.

        Noise tips the answers near a boundary either way. Their share grows with the noise, and
        the net loss with its square. So the share, which few samples measure well, foretells the
        loss, which they do not. The two estimates are weighed by their variances.
        """
        variance, wrong = _standard_error(scored) ** 2, 1 - scored.score - scored.drop
        if not (variance and 0 < wrong < 1):
            return scored.drop
        usual = (variance * self.problem.judged) ** 2 / (_TIPPED * wrong)
        return scored.drop + max(0.0, usual - scored.drop) / (1 + (usual / 2) ** 2 / variance)


def _standard_error(scored: Score) -> float:
    return (scored.interval[1] - scored.interval[0]) / 4


def _latency(trial: Trial) -> float:
    return trial.shares["latency"]
