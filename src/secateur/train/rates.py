"""Finding a recovery's learning rate by trying a few, since one that is too high is ruinous."""

from dataclasses import replace
from itertools import islice
from math import inf, log2

import torch

from secateur.model.module import Model
from secateur.span import Span
from secateur.train.learner import Learner, Mode
from secateur.train.plan import TrainingPlan

_FEWEST_STEPS, _MOST_STEPS, _STEPS_SHARE = 4, 32, 0.04  # of one trial
_JUDGED_SAMPLES = 48
_RATIO, _USUAL_RATES, _RATES = 2.5, 2, 6
# A short trial flatters a low rate. So that has to win by this share for each doubling of the run
# beyond the longest trial.
_HANDICAP = 0.03
_RUINOUS = 0.85  # below the usual rates, what the next has to leave of the loss


def find_rate(
    model: Model, plan: TrainingPlan, mode: Mode, device: torch.device, span: Span
) -> float:
    """From the plan's rate downward, until the next lower one is not clearly better.

    Each trial is a whole schedule in small, on the same batches, and is judged on the next ones.
    """
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, round(_STEPS_SHARE * plan.iterations)))
    if plan.iterations < 6 * steps:
        return plan.lr  # the trials would take longer than the run
    answers = {} if plan.answers is None else plan.answers  # the teacher runs once for all

    def loss_after(rate: float) -> float:
        trial = replace(plan, lr=rate, iterations=steps, answers=answers)
        learner = Learner(model, trial, mode, device)
        batches = learner.batches(until=steps + max(2, _JUDGED_SAMPLES // plan.step_size))
        for batch in islice(batches, steps):
            span.report(0)
            learner.step(batch)
        loss = float(torch.stack([learner.look(batch) for batch in batches]).mean())
        span.log(f"a rate of {rate:g} gives a loss of {loss:.4g} after {steps} steps")
        return loss if loss < inf else inf

    clearly = (1 - _HANDICAP) ** max(0, log2(plan.iterations / _MOST_STEPS))
    rate, loss = plan.lr, loss_after(plan.lr)
    for tried in range(1, _RATES):
        lower = float(f"{rate / _RATIO:.1e}")
        needed = clearly if tried < _USUAL_RATES else min(clearly, _RUINOUS)
        if not (found := loss_after(lower)) <= needed * loss:
            break
        rate, loss = lower, found
    return rate
