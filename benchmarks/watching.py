"""Printing a job's log as it runs, with the time and the memory that it has taken so far."""

import resource
import time

from secateur.spec.events import Event, Log

_BEGAN = time.monotonic()


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def show(event: Event) -> None:
    if isinstance(event, Log):
        seconds = time.monotonic() - _BEGAN
        print(f"  {seconds:5.0f} s, {peak_gb():.1f} GB: {event.message}", flush=True)
