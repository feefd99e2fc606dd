"""What the strategies share: a list of ideas, of which the first that is new and fits is taken."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isclose, log, prod

from secateur.compress.surrogate import Surrogate
from secateur.spec.trials import REPAIRED, CutKind, Design, Rounding, Trial, TrialLog

WORTHWHILE = 1.04
"""The least gain in speed or divergence that is worth a trial."""
MIXING_COST = 1.05
"""What each further kind in a mix has to gain, for its time and for being harder to predict."""

_RECOVERY_SHARE = 0.4  # of the allowance, which cuts may not use up where a recovery fits in it
_STATISTICS_SHARE = 0.4  # of a cut's work, which is kept where it is the first cut again
_GROWTH = 4  # from one recovery's samples to the next one's
_SAME_DEPTH = 0.08  # levels whose depths are this close make one design


@dataclass(frozen=True)
class SearchProblem:
    """What a search is asked for and may do, and about how long things take."""

    seconds: float
    """The whole allowance."""
    kinds: tuple[CutKind, ...]
    roundings: tuple[Rounding, ...] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    """The budget as shares, the tightest first."""
    measured: bool = False
    """Whether the budget has a unit that must be measured."""
    max_drop: float | None = None
    confident: bool = False
    """Whether the upper end of the drop's interval has to keep to `max_drop`."""
    judged: int = 0
    """The samples that a drop is measured on."""
    may_crop: bool = False
    refines: bool = False
    """Whether a plain `prune` of this model refines."""
    first_recovery: int = 0
    most_recovery: float = inf
    """In samples, like the first."""
    work: Mapping[str, float] = field(default_factory=dict)
    """Seconds at the input model's size: for each kind, `refined`, `rounding`, `judging`, and the
    shortest `recovery` that is likely to pay."""

    def is_judged(self, trial: Trial) -> bool:
        """Whether it is measured well enough to be delivered."""
        return trial.scored is not None and (trial.careful or not self.measured)

    def excess(self, trial: Trial) -> float:
        """Its largest share, as a multiple of that share's limit."""
        return max((trial.shares[unit] / limit for unit, limit in self.limits.items()), default=0.0)


@dataclass(frozen=True)
class Move:
    design: Design
    essential: bool = False
    """Whether it is built however long that takes, since there is no sound model without it."""
    reserve: float = 0.0
    """The seconds that must be left after it."""
    seconds: float = 0.0
    """What its recovery may take."""


class Strategy(ABC):
    """A reading of one log. A longer log gets a new one."""

    def __init__(self, problem: SearchProblem, log: TrialLog) -> None:
        self.problem, self.log, self.trials = problem, log, log.trials
        self.kinds = [kind for kind in problem.kinds if kind not in log.inapplicable]
        self.skipped: list[Design] = []
        """What `next` passed over for want of time."""

    @abstractmethod
    def ranking(self) -> list[Trial]:
        """The trials that meet the goal, the best first."""

    @abstractmethod
    def _ideas(self, left: float) -> Iterator[Move]:
        """The most pressing first. Some may have been tried, or take too long."""

    @cached_property
    def best(self) -> Trial | None:
        return next(iter(self.ranking()), None)

    def next(self, left: float) -> Move | None:
        """None where nothing that is worth trying fits into the seconds that are left."""
        for move in self._ideas(left):
            if self._was_tried(move.design):
                continue
            if move.essential or self._estimate(move.design) <= left - move.reserve:
                return move
            self.skipped.append(move.design)
        return None

    def allows(self, trial: Trial) -> bool:
        """An earlier search may have been free to do more than this one."""
        design, problem = trial.design, self.problem
        return (
            design.levels.keys() <= {*problem.kinds}
            and design.rounding in (None, *problem.roundings)
            and (problem.may_crop or not design.crop)
            and design.recovery <= problem.most_recovery
        )

    @cached_property
    def _surrogate(self) -> Surrogate:
        """A crop is taken on where the best trial has one."""
        return Surrogate(self.log, self.best.design.crop if self.best else 0.0)

    @property
    def _for_recovery(self) -> float:
        """The seconds that are set aside for it. One that would be too short gets what is left."""
        seconds = _RECOVERY_SHARE * self.problem.seconds
        pays = self.problem.first_recovery and self.problem.work.get("recovery", 0) <= seconds
        return seconds if pays else 0.0

    def _alone(self, rounding: Rounding) -> Trial | None:
        """The latest trial of a rounding with no cut."""
        alone = (t for t in reversed(self.trials) if t.design.rounding == rounding)
        return next((trial for trial in alone if not trial.design.levels), None)

    def _again(self, trial: Trial, **changes: object) -> Design:
        """A design with the same shapes."""
        return trial.design.model_copy(update={"base": self.trials.index(trial), **changes})

    def _recovery(self, trial: Trial, seconds: float) -> Iterator[Move]:
        """Distil for at most these seconds: briefly at first, and then longer while that pays."""
        problem = self.problem
        done = [t for t in self.trials if t.design.recovery and _is_alike(t.design, trial.design)]
        samples: float = problem.first_recovery
        if done:
            last = done[-1]
            before = done[-2] if done[1:] else self.trials[last.design.base or 0]
            paid = (last.divergence or inf) * WORTHWHILE**2 < (before.divergence or 0)
            if not paid or last.asked.recovery >= problem.most_recovery:
                return
            # The last one that can fit takes all the time there is.
            final = seconds < _GROWTH**2 * last.seconds
            samples = last.design.recovery * _GROWTH ** (1 + 2 * final)
        if not (samples := int(min(samples, problem.most_recovery))):
            return
        design = self._again(trial, recovery=samples)
        seconds -= self._estimate(design)
        if seconds > (1.5 * done[-1].seconds if done else 2 * self._estimate(design)):
            yield Move(design, seconds=seconds)
        else:
            self.skipped.append(design)

    def _was_tried(self, design: Design) -> bool:
        def options(each: Design) -> dict[str, object]:
            return each.model_dump(exclude={"levels"})

        return any(
            options(trial.asked) == options(design) and _is_near(known, design)
            for trial in self.trials
            for known in (trial.asked, trial.design)
        )

    def _estimate(self, design: Design) -> float:
        """About the seconds that a design takes, its recovery aside, at the pace of its like."""
        timed = [t for t in self.trials[1:] if t.divergence is not None and not t.design.recovery]
        timed.sort(key=lambda trial: len(_tasks(trial.design) ^ _tasks(design)), reverse=True)
        nearest = timed[-1] if timed and _tasks(timed[-1].design) & _tasks(design) else None
        if nearest is None:
            return self._work(design, self.trials)
        before = self.trials[: self.trials.index(nearest)]
        pace = nearest.seconds / max(self._work(nearest.design, before), 1e-9)
        return pace * self._work(design, self.trials)

    def _work(self, design: Design, earlier: Sequence[Trial]) -> float:
        work, levels = self.problem.work, design.levels
        cutting = sum(work.get(task, 0) for task in _tasks(design) - {"rounding"})
        first = [*levels][:1]
        if (
            first
            and first[0] in _tasks(design)
            and any([*t.design.levels][:1] == first for t in earlier)
        ):
            cutting -= _STATISTICS_SHARE * work.get(first[0], 0)
        finishing = work.get("judging", 0) + work.get("rounding", 0) * bool(design.rounding)
        return cutting * levels.get("resolution", 1) + finishing * prod(levels.values()) ** 0.5


def _tasks(design: Design) -> set[str]:
    """What has to be done for it. A base's cuts are at hand, unless they are to be refined."""
    cuts: set[str] = {*design.levels, *["refined"] * design.refined}
    at_hand = design.base is not None and (design.recovery or not design.refined)
    return (set() if at_hand else cuts) | ({"rounding"} if design.rounding else set())


def is_repaired(design: Design) -> bool:
    return any(kind in REPAIRED for kind in design.levels)


def _is_alike(one: Design, other: Design) -> bool:
    """Whether they differ in their recovery alone."""
    fields = {"levels", "crop", "refined", "rounding"}
    return one.model_dump(include=fields) == other.model_dump(include=fields)


def _is_near(one: Design, other: Design) -> bool:
    """A level that is left to the landing does not count."""
    if one.levels.keys() != other.levels.keys():
        return False
    kinds = list(other.levels)[: len(other.levels) - other.land]
    return all(
        isclose(log(one.levels[kind]), log(other.levels[kind]), rel_tol=_SAME_DEPTH)
        for kind in kinds
    )
