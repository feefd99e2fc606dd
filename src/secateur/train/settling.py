"""Deciding all of a training step that is timed or tried, so that the run itself reads no clock."""

import time
from collections.abc import Callable
from dataclasses import asdict

from secateur.context import Context
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.training import Distill, Train
from secateur.train.pacing import measure_pace
from secateur.train.plan import TrainingPlan
from secateur.train.rates import find_rate
from secateur.train.tuning import choose_mode

Step = Train | Distill

_LONG = 10**6  # steps, which stand for a length that is not yet known
_RATE_SHARE = 0.15  # of the time, for trying rates


def settle(
    model: Model,
    step: Step,
    planned: Callable[[Step], TrainingPlan],
    context: Context,
    began: float,
    review_seconds: float,
) -> Step:
    """The step with its length, batch size, layout, precision and rate written out.

    `minutes` count from `began`, by `time.perf_counter`.
    """
    device, span = context.device, Span(context.reporter, "timing")
    most, end = step.steps or _LONG, began + 60 * (step.minutes or 0)

    def changed(**options: object) -> Step:
        return step.model_copy(update=options)

    def left() -> float:
        return end - time.perf_counter()

    # A run by the clock is first timed at its smallest batch, since it may be short.
    plan = planned(changed(steps=1) if step.minutes else step)
    lasting = planned(changed(steps=most, batch_size=plan.batch_size)) if step.minutes else plan
    mode = choose_mode(model, lasting, device, span)
    step, pace = changed(**asdict(mode)), None
    if step.minutes:
        seconds = left() * (1 - _RATE_SHARE * (plan.recovery and step.lr is None))
        pace = measure_pace(model, plan, mode, device, span, seconds)
        views = pace.steps(seconds, plan, review_seconds) * plan.step_size
        sized = planned(changed(steps=None, epochs=views / len(plan.split)))
        if sized.step_size != plan.step_size:
            pace = measure_pace(model, sized, mode, device, span, seconds)
        steps = min(most, pace.steps(seconds, sized, review_seconds))
        plan = planned(step := changed(minutes=None, steps=steps, batch_size=sized.batch_size))
    if plan.recovery and step.lr is None:
        trying = Span(context.reporter, "trying rates")
        step = changed(lr=find_rate(model, plan, mode, device, trying))
    if pace:
        step = changed(steps=min(most, pace.steps(left(), plan, review_seconds)))
    return step
