"""Distillation that is sized to the time which a search has left."""

import time
from dataclasses import replace
from math import log2

import torch

from secateur.context import Context
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.training import Distill
from secateur.train.learner import Learner
from secateur.train.plan import Hook, TrainingPlan, plan_training
from secateur.train.tuning import choose_mode

_LEAST_BATCH, _LEAST_STEPS = 8, 64  # a short lesson gains more from steps than from steady ones


def fitted_lesson(
    student: Model, teacher: Model, longest: Distill, seconds: float, context: Context
) -> Distill:
    """The longest lesson that takes so many seconds, by timing a step of it.

    MACs are a poor guide: bfloat16 alone can more than double the pace.
    """
    start, unhinted = time.monotonic(), longest.model_copy(update={"feature_weight": 0})
    plan = plan_training(
        student, unhinted, context, teacher=teacher, teacher_weight=1, hook=Hook(), damage=0
    )
    least = min(_LEAST_BATCH, plan.step_size)
    pace = _seconds_per_step(student, replace(plan, step_size=least, passes=1), context) / least
    samples = max(1, (seconds - (time.monotonic() - start)) / pace)
    if samples >= plan.iterations * plan.step_size:
        return longest
    batch_size = min(plan.step_size, max(least, 2 ** int(log2(samples / _LEAST_STEPS))))
    sizes = {"epochs": samples / len(plan.split), "batch_size": batch_size}
    return longest.model_copy(update=sizes)


def _seconds_per_step(student: Model, plan: TrainingPlan, context: Context) -> float:
    gpus = [context.device.index or 0] if context.device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.enable_grad(), reusing_memory():
        mode = choose_mode(student, plan, context.device, Span(context.reporter, "timing"))
        learner = Learner(student, plan, mode, context.device)
        batch, times = next(learner.batches()), []
        for _ in range(2):  # the first step prepares kernels and the optimiser's state
            start = time.monotonic()
            learner.step(batch)
            times.append(time.monotonic() - start)
    return min(times)
