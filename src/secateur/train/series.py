"""A run's series, at iterations that depend on nothing but its length."""

import math
import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from torch import Tensor

from secateur.spec.events import Reporter
from secateur.spec.training import Review
from secateur.train.plan import TrainingPlan

_POINTS, _LONGEST_GAP = 200, 50


class Series:
    """Averages each step's values until the next point is due."""

    def __init__(self, plan: TrainingPlan, reporter: Reporter, *, scaled: bool) -> None:
        self._plan, self._reporter, self._scaled = plan, reporter, scaled
        self._gap = max(1, min(_LONGEST_GAP, plan.iterations // _POINTS))
        self._pending: list[dict[str, float]] = []
        self._unread: list[dict[str, Tensor | float]] = []
        self._since = time.perf_counter()
        self.loss = 0.0
        """The loss at the latest point."""

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        self._unread.append({**values, "seconds": time.perf_counter() - self._since})

    def read(self) -> list[dict[str, float]]:
        """The values of the steps since the last call, for which it waits for the device."""
        self.start_clock()
        steps = [{name: float(value) for name, value in each.items()} for each in self._unread]
        if steps:
            steps[-1]["seconds"] += time.perf_counter() - self._since
        for values in steps if self._scaled else ():
            # With loss scaling an overflow is routine: the step is skipped and the scale lowered.
            if not math.isfinite(values["grad_norm"]):
                del values["grad_norm"]
        self._pending, self._unread = self._pending + steps, []
        return steps

    def due(self, iteration: int) -> bool:
        return iteration % self._gap == 0

    def emit(self, iteration: int, review: Review | None) -> None:
        names = dict.fromkeys(name for values in self._pending for name in values)
        point = {name: fmean(v[name] for v in self._pending if name in v) for name in names}
        point["lr"] = self._pending[-1]["lr"]
        point["images_per_second"] = self._plan.step_size / point.pop("seconds")
        point["epoch"] = iteration / self._plan.per_epoch
        if review is not None:
            scores = review.model_dump(exclude={"iteration", "metric"}, exclude_none=True)
            point |= {f"holdout_{name}": value for name, value in scores.items()}
        self._pending, self.loss = [], point["loss"]
        self._reporter.point(iteration, **point)

    def state_dict(self) -> dict[str, Any]:
        return {"pending": list(self._pending), "loss": self.loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending, self.loss = list(state["pending"]), state["loss"]
