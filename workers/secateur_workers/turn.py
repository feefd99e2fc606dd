"""When a long job gives up its slot to a project that has none."""

import time
from collections.abc import Callable
from contextlib import suppress

from secateur.store.errors import StoreError
from secateur.store.settings import ServiceSettings


class Turn:
    """One attempt's hold on its slot."""

    def __init__(self, settings: ServiceSettings, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted, self._grace = is_wanted, 2 * settings.tick_seconds
        self._ends = time.monotonic() + settings.turn_seconds
        self._wanted_since: float | None = None

    def is_over(self) -> bool:
        """Ask about once a second. An idle worker elsewhere first gets its chance at the rival."""
        if (now := time.monotonic()) < self._ends:
            return False
        with suppress(StoreError):
            self._wanted_since = (self._wanted_since or now) if self._is_wanted() else None
        return self._wanted_since is not None and now > self._wanted_since + self._grace
