"""Turning `minutes` into a count of optimiser steps, by timing a few."""

import time
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from secateur.data.batch import Batch
from secateur.model.module import Model
from secateur.span import Span
from secateur.train.learner import Learner, Mode
from secateur.train.plan import TrainingPlan

_MOST_STEPS = 16  # that are timed; texts differ in length from batch to batch
_TIMING_SHARE = 0.015


@dataclass(frozen=True)
class Pace:
    """The seconds that a step takes."""

    student: float
    teacher: float = 0.0
    """What comes on top the first time that a batch is seen, where batches repeat."""

    def steps(self, seconds: float, plan: TrainingPlan, review_seconds: float) -> int:
        """How many fit, with a review after each epoch and at the end."""
        each = self.student + review_seconds / plan.per_epoch
        known = min(len(plan.answers or ()), plan.per_epoch)
        steps = np.array([0, known, plan.per_epoch, 2**40])
        costs = steps * each + (steps.clip(known, plan.per_epoch) - known) * self.teacher
        return max(1, int(np.interp(seconds - review_seconds, costs, steps)))


def measure_pace(
    model: Model, plan: TrainingPlan, mode: Mode, device: torch.device, span: Span, seconds: float
) -> Pace:
    """Time real steps, the loading of their batches included, for a small share of `seconds`."""
    answers: dict[Any, Any] | None = None if plan.answers is None else {}
    learner = Learner(
        model, replace(plan, iterations=_MOST_STEPS + 1, answers=answers), mode, device
    )

    def step(batch: Batch) -> None:
        span.report(0)
        float(learner.step(batch)["loss"])  # waits for a GPU

    batches = learner.batches()
    step(next(batches))  # prepares kernels and the optimiser's state
    start, seen = time.perf_counter(), list[Batch]()
    for batch in islice(batches, min(_MOST_STEPS, max(1, plan.per_epoch - 1))):
        step(batch)
        seen.append(batch)
        if time.perf_counter() - start > _TIMING_SHARE * seconds:
            break
    first = (time.perf_counter() - start) / len(seen)
    if answers is None:
        return Pace(first)
    start, learner.iteration = time.perf_counter(), 1
    for batch in seen:
        step(batch)
    again = min(first, (time.perf_counter() - start) / len(seen))
    return Pace(again, first - again)
