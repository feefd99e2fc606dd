from itertools import product
from math import log, prod

import numpy as np
import pytest

from secateur.compress.allocation import Allocation, Curve, Trial


def test_a_curve_goes_through_its_trials_and_is_quadratic_beyond_them():
    curve = Curve([0.9, 0.8, 0.64, 0.5], {0.8: Trial({"latency": 0.9}, 0.1)})
    assert np.exp(curve.log_shares("latency"))[1:3] == pytest.approx([0.9, 0.81])
    assert curve.divergences()[1:3] == pytest.approx([0.1, 0.4])
    curve.trials[0.5] = Trial({"latency": 0.6}, 0.05)  # by noise, better than a milder cut
    assert np.exp(curve.log_shares("latency"))[3] == pytest.approx(0.6)
    assert curve.divergences()[3] == pytest.approx(0.1)


def test_two_quadratic_curves_share_a_budget_in_inverse_proportion():
    levels = np.geomspace(0.99, 0.3, 120).tolist()
    curves = {k: Curve(levels, {0.5: Trial({"macs": 0.5}, d)}) for k, d in (("a", 1), ("b", 3))}
    plan = Allocation(curves, ["macs"]).within({"macs": 0.5})
    assert log(plan.levels["a"]) / log(0.5) == pytest.approx(0.75, abs=0.03)
    assert plan.divergence == pytest.approx(0.75, rel=0.04) and plan.shares["macs"] <= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_the_plan_is_as_good_as_trying_every_mix(seed):
    random, units = np.random.default_rng(seed), ["macs", "params"]

    def curve():
        shares, harms = random.uniform(0.7, 1, (4, 2)).cumprod(0), random.random(4).cumsum()
        trials = [
            Trial(dict(zip(units, s, strict=True)), h) for s, h in zip(shares, harms, strict=True)
        ]
        return Curve(levels := [0.9, 0.7, 0.5, 0.3], dict(zip(levels, trials, strict=True)))

    curves, none = {kind: curve() for kind in "abc"}, Trial(dict.fromkeys(units, 1), 0)
    mixes = product(*([none, *curve.trials.values()] for curve in curves.values()))
    least = min(
        sum(trial.divergence for trial in mix)
        for mix in mixes
        if all(prod(trial.shares[unit] for trial in mix) <= 0.46 for unit in units)
    )
    plan = Allocation(curves, units).within(dict.fromkeys(units, 0.5))
    assert max(plan.shares.values()) <= 0.5 and plan.divergence <= least + 1e-9


def test_out_of_reach_gives_the_nearest_plan():
    curves = {"a": Curve([0.9, 0.8], {0.8: Trial({"macs": 0.8}, 1)})}
    assert Allocation(curves, ["macs"]).within({"macs": 0.1}).levels == {"a": 0.8}
    assert Allocation(curves, ["macs"]).cheapest(0.5).levels == {"a": 0.9}
