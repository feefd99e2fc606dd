"""Several workers on the made-up world of the strategies' tests, by a made-up clock."""

import pytest

from secateur.compress.asking import next_move
from secateur.spec.trials import Design
from tests.cuts.test_strategies import World


def search(world, workers, seconds, **goal):
    problem = world.problem(seconds, first_recovery=4000, **goal)
    trials, running, now = [world.trial(Design(), problem)], [], 0.0
    while True:
        strategy = world.strategy(problem, trials)
        while len(running) < workers and (
            move := next_move(problem, strategy.log, [m for *_, m in running], seconds - now)
        ):
            trial = world.trial(move.design, problem, move.seconds)
            running.append((now + trial.seconds, trial, move))
        if not running:
            return strategy, now
        running.sort(key=lambda each: each[0])
        now, trial, _ = running.pop(0)
        trials.append(trial)


@pytest.mark.parametrize("goal", [{"max_drop": 0.01}, {"limits": {"latency": 0.25}}])
def test_a_second_worker_adds_trials_within_the_time_and_does_no_harm(goal):
    world = World({"resolution": 3.0, "channels": 0.1, "ranks": 0.3}, {"int8": 2})
    (one, _), (two, spent) = (search(world, workers, 400, **goal) for workers in (1, 2))
    asked = [trial.asked.model_dump_json() for trial in two.trials]
    assert len(one.trials) < len(asked) == len({*asked}) and spent <= 400
    if "max_drop" in goal:
        assert two.best.shares["latency"] <= one.best.shares["latency"]
    else:
        assert two.best.divergence <= one.best.divergence
