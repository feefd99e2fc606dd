"""The strategies on made-up logs, from a world whose best design is known by a formula."""

from dataclasses import dataclass, field
from math import log, prod

import numpy as np
import pytest

from secateur.compress.strategies import SearchProblem, strategy_for
from secateur.compress.surrogate import Surrogate
from secateur.spec.trials import Design, Score, Stage, Trial, TrialLog

LADDER = tuple(np.geomspace(0.98, 0.04, 120).tolist())
WORK = {"resolution": 1, "channels": 60, "ranks": 60, "refined": 90, "rounding": 20, "judging": 5}


@dataclass
class World:
    """A cut's divergence is `scale * depth**2`, and the drop is a tenth of the divergence."""

    scales: dict = field(default_factory=lambda: {"resolution": 1.0, "channels": 3.0})
    speedups: dict = field(default_factory=dict)
    recovered: object = lambda samples: 0.5
    slowness: float = 1.0
    mistakes: dict = field(default_factory=dict)
    ceiling: float | None = None

    def problem(self, seconds, **options):
        usual = {"kinds": tuple(self.scales), "roundings": tuple(self.speedups), "work": WORK}
        return SearchProblem(seconds=seconds, **usual | options)

    def search(self, seconds, trials=None, **options):
        problem, spent = self.problem(seconds, **options), 0.0
        trials = list(trials or [self.trial(Design(), problem)])
        while move := (strategy := self.strategy(problem, trials)).next(seconds - spent):
            trials.append(self.trial(move.design, problem, move.seconds))
            spent += trials[-1].seconds
            assert len(trials) < 60
        return strategy, spent

    def strategy(self, problem, trials):
        ladders = {kind: LADDER for trial in trials for kind in trial.design.levels}
        return strategy_for(problem, TrialLog(trials=trials, ladders=ladders, ceiling=self.ceiling))

    def trial(self, asked, problem, allowed=0.0):
        levels, speedup = dict(asked.levels), self.speedups.get(asked.rounding, 1)
        if asked.land and asked.base is None:
            *_, last = levels
            rest = prod(levels.values()) / levels[last] / speedup
            levels[last] = min(0.98, 0.999 * problem.limits["latency"] / rest)
        samples = min(asked.recovery, int(100 * allowed / self.slowness) or asked.recovery)
        design = asked.model_copy(update={"levels": levels, "recovery": samples})
        shares = np.cumprod([1, *levels.values(), *[1 / speedup] * bool(asked.rounding)])
        kinds = [*levels, *filter(None, [asked.rounding])]
        harm = sum(self.scales[kind] * log(level) ** 2 for kind, level in levels.items())
        harm *= 0.8**asked.refined * (self.recovered(samples) if samples else 1)
        harm += 1e-3 * bool(asked.rounding)
        fresh = asked.base is None or (asked.refined and not samples)
        tasks = [*[*levels, *["refined"] * asked.refined] * fresh, "judging"]
        tasks += ["rounding"] * bool(asked.rounding)
        drop = harm / 10
        return Trial(
            asked=asked,
            design=design,
            stages=[
                Stage(kind=k, shares={"latency": x}) for k, x in zip(kinds, shares[1:], strict=True)
            ],
            shares={"latency": shares[-1]},
            careful=True,
            seconds=self.slowness
            * (sum(WORK[task] for task in tasks) + bool(allowed) * samples / 100),
            divergence=harm,
            expected_drop=drop * prod(self.mistakes.get(kind, 1) for kind in levels),
            scored=Score(score=1 - drop, drop=drop, interval=(drop - 0.002, drop + 0.002)),
        )


def names(strategy):
    return [(*t.design.levels, *filter(None, [t.design.rounding])) for t in strategy.trials[1:]]


def test_the_simple_tricks_come_first():
    world = World(
        {"resolution": 1, "channels": 1, "ranks": 1}, {"int8": 1.5, "int8 convolutions": 2}
    )
    strategy, _ = world.search(3600, limits={"latency": 0.25})
    assert names(strategy)[:4] == [
        ("int8",),
        ("int8 convolutions",),
        ("resolution", "int8 convolutions"),
        ("channels", "int8 convolutions"),
    ]
    assert all(trial.design.plain for trial in strategy.trials[3:5])


def test_two_kinds_share_a_budget_in_inverse_proportion_to_their_harm():
    strategy, _ = World().search(3600, limits={"latency": 0.5})
    levels = strategy.best.design.levels
    assert log(levels["resolution"]) / log(0.5) == pytest.approx(0.75, abs=0.1)
    assert strategy.best.divergence == pytest.approx(0.8 * 0.75 * log(0.5) ** 2, rel=0.05)


@pytest.mark.parametrize(("harm", "overruns"), [(5.0, True), (0.01, False)])
def test_it_runs_over_for_a_trick_only_while_its_best_is_unsound(harm, overruns):
    strategy, spent = World({"resolution": harm, "channels": 0.001}).search(
        10, limits={"latency": 0.5}
    )
    assert (spent > 10, "channels" in strategy.best.design.levels) == (overruns, overruns)
    assert strategy.skipped


@pytest.mark.parametrize("slowness", [1, 3])
def test_more_time_is_never_worse_and_is_kept_to(slowness):
    world, harms = World({"resolution": 0.3, "channels": 0.5, "ranks": 0.4}, slowness=slowness), []
    for seconds in (400, 800, 1600, 6400):
        strategy, spent = world.search(seconds, limits={"latency": 0.5}, first_recovery=4000)
        harms.append(strategy.best.divergence)
        assert spent <= 1.1 * seconds
    assert harms == sorted(harms, reverse=True) and harms[-1] < 0.5 * 0.3 * log(0.5) ** 2


def test_recoveries_grow_while_they_pay_and_then_the_search_ends_early():
    def lengths(recovered):
        world = World({"resolution": 1.0}, recovered=recovered)
        strategy, spent = world.search(36_000, limits={"latency": 0.5}, first_recovery=4000)
        return [t.design.recovery for t in strategy.trials if t.design.recovery], spent

    flat, spent = lengths(lambda samples: 0.5)
    assert flat == [4000, 16_000] and spent < 300
    paying, spent = lengths(lambda samples: 10 / samples**0.3)
    assert paying[:3] == [4000, 16_000, 64_000] and 0.8 * 36_000 < spent <= 36_000


def test_a_lower_divergence_does_not_win_with_more_changed_answers():
    world = World({"resolution": 1.0, "ranks": 0.5}, mistakes={"ranks": 10})
    strategy, _ = world.search(3600, limits={"latency": 0.5})
    assert min(trial.divergence for trial in strategy.ranking()) < strategy.best.divergence
    assert [*strategy.best.design.levels] == ["resolution"]


@pytest.mark.parametrize("scale", [0.02, 0.2, 2.0])
def test_a_drop_is_spent_nearly_whole_and_then_again_after_a_recovery(scale):
    world = World({"channels": scale}, {"int8": 2})
    depth = (0.1 / scale) ** 0.5  # at which the drop is 0.01
    plain, _ = world.search(3600, max_drop=0.01)
    assert plain.best.design.rounding == "int8" and plain.best.scored.drop <= 0.01
    # It stops where the next trial would be less than 4% faster.
    assert -log(plain.best.design.levels["channels"] / 1.04) > 0.75 * depth
    assert sum(bool(t.design.rounding and t.design.levels) for t in plain.trials) == 1

    taught, _ = world.search(3600, max_drop=0.01, first_recovery=4000)
    assert taught.best.design.recovery and taught.best.scored.drop <= 0.01
    assert -log(taught.best.design.levels["channels"]) > depth


@pytest.mark.parametrize("left", [1.0, 0.9])
def test_another_cut_is_distilled_only_if_the_first_gained(left):
    world = World({"channels": 0.2}, recovered=lambda samples: left)
    problem = world.problem(3600, max_drop=0.01, first_recovery=4000)
    designs = [Design(levels=x) for x in ({}, *({"channels": x} for x in (0.55, 0.495, 0.4)))]
    designs.append(Design(levels={"channels": 0.4}, base=3, recovery=4000))
    trials = [world.trial(design, problem) for design in designs]
    strategy, _ = world.search(3600, trials, max_drop=0.01, first_recovery=4000)
    assert any(trial.design.recovery for trial in strategy.trials[5:]) == (left < 1)


@pytest.mark.parametrize("speedups", [{}, {"int8": 2.5}])
def test_factors_wait_for_a_recovery_where_the_winner_will_be_rounded(speedups):
    world = World({"channels": 0.1, "ranks": 0.1}, speedups)
    strategy, _ = world.search(7200, max_drop=0.01, first_recovery=4000)
    designs = [trial.design for trial in strategy.trials]
    factored = next(n for n, design in enumerate(designs) if "ranks" in design.levels)
    assert any(design.recovery for design in designs[:factored]) == bool(speedups)


def test_a_first_cut_needs_the_time_for_one_rounding_only():
    world = World({"channels": 0.02}, {"int8": 2})
    strategy, spent = world.search(25 + 65 + 25, max_drop=0.01)
    assert names(strategy)[-1] == ("channels", "int8") and spent <= 115
    assert strategy.best is strategy.trials[-1]


@pytest.mark.parametrize("left", [0, 3600])
def test_a_refuted_trial_gives_way_to_a_rounded_cut_under_the_ceiling(left):
    world = World({"channels": 0.05}, {"int8": 2})
    first, _ = world.search(3600, max_drop=0.01)
    world.ceiling = first.best.divergence / 2
    best = world.search(left, first.trials, max_drop=0.01)[0].best
    assert best.design.rounding and best.design.levels
    assert (0.5 if left else 0) < best.divergence / world.ceiling < 1


def test_no_cut_leaps_to_more_than_twice_the_speed_of_the_best():
    strategy, _ = World({"channels": 1e-4, "ranks": 1e-4}).search(3600, max_drop=0.01)
    shares = np.minimum.accumulate([trial.shares["latency"] for trial in strategy.trials])
    assert shares[-1] < 0.01 and (shares[:-1] / shares[1:]).max() <= 2.01


@pytest.mark.parametrize(
    "goal", [{"limits": {"latency": 0.5}, "refines": True}, {"max_drop": 0.01}]
)
def test_a_cut_that_loses_nothing_is_chosen(goal):
    strategy, _ = World({"resolution": 1.0, "channels": 0.0}).search(3600, **goal)
    best = strategy.best
    assert "channels" in best.design.levels
    assert best.shares["latency"] < 0.1 if "max_drop" in goal else best is strategy.trials[-1]


def test_a_lucky_trial_does_not_pass_against_the_trend_of_the_others():
    world = World({"channels": 1.0})
    problem = world.problem(0, max_drop=0.01)
    trials = [
        world.trial(Design(levels=x), problem)
        for x in ({}, *({"channels": x} for x in (0.8, 0.7, 0.6, 0.55)))
    ]
    lucky = Score(score=0.991, drop=0.009, interval=(0.0, 0.018))
    trials[-1] = trials[-1].model_copy(update={"scored": lucky})
    assert world.strategy(problem, trials).best is trials[1]


@pytest.mark.parametrize(("samples", "passes"), [(400, False), (10_000, True)])
def test_few_samples_do_not_excuse_many_changed_answers(samples, passes):
    world = World({"channels": 1.0})
    problem = world.problem(0, max_drop=0.01, judged=samples)
    dense, cut = (world.trial(Design(levels=x), problem) for x in ({}, {"channels": 0.5}))
    reach = 2 * (0.08 / samples) ** 0.5  # 8% of the answers change, as many each way
    even = Score(score=0.9, drop=0.0, interval=(-reach, reach))
    trials = [dense, cut.model_copy(update={"scored": even})]
    assert world.strategy(problem, trials).best is trials[passes]


def test_an_earlier_searchs_trials_steer_the_next_one_under_another_goal():
    world = World({"resolution": 1.0, "channels": 3.0})
    first, _ = world.search(3600, limits={"latency": 0.5})
    afresh, _ = world.search(3600, max_drop=0.02)
    going_on, _ = world.search(3600, first.trials, max_drop=0.02)
    # It knows already that channels alone lose too much.
    assert ("channels",) in names(afresh) and names(going_on).count(("channels",)) == 1
    assert going_on.best.shares["latency"] <= 1.05 * afresh.best.shares["latency"]


def test_the_surrogate_finds_each_kinds_law_from_whole_trials():
    world = World()
    designs = [
        {},
        {"resolution": 0.5},
        {"resolution": 0.8},
        {"channels": 0.6},
        {"resolution": 0.7, "channels": 0.9},
    ]
    trials = [world.trial(Design(levels=levels), None) for levels in designs]
    surrogate = Surrogate(TrialLog(trials=trials, ladders=dict.fromkeys(world.scales, LADDER)))
    unseen = world.trial(Design(levels={"resolution": 0.6, "channels": 0.8}), None)
    assert surrogate.divergence(unseen.design) == pytest.approx(unseen.divergence, rel=0.15)
    assert surrogate.share(unseen.design, "latency") == pytest.approx(0.48)
