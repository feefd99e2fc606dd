"""Timing a call."""

import time
from collections.abc import Callable
from math import ceil

from secateur.spec.speed import Target

_LEAST_MS = 1.0  # quicker calls are timed several at once
_CACHED_MS = 40.0  # a slower model does not stay in the caches anyway


class Stopwatch:
    """Times one model, again and again."""

    def __init__(self, call: Callable[[], object], target: Target) -> None:
        self._call = call
        # One thread's own clock stands still while other programs have its core.
        alone = target.device == "cpu" and target.threads == 1
        self._clock = time.thread_time if alone and _ticks_finely() else time.perf_counter
        self._last_ms = min(self._time(1) for _ in range(3))

    def __call__(self) -> float:
        """Milliseconds for one call."""
        if self._last_ms < _CACHED_MS:
            self._call()  # the other model has just emptied the caches
        return self._time(ceil(_LEAST_MS / self._last_ms))

    def _time(self, calls: int) -> float:
        start = self._clock()
        for _ in range(calls):
            self._call()
        return max(self._clock() - start, 1e-6) * 1e3 / calls


def _ticks_finely() -> bool:
    """Some systems and sandboxes count a thread's time in steps of 10 ms, whatever they claim."""
    return len({time.thread_time_ns() for _ in range(64)}) > 8
