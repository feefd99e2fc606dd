"""When a job gives up its slot: a long one to a project that has none, a child to any better."""

import time
from contextlib import suppress

from secateur.store.errors import StoreError
from secateur.store.settings import ServiceSettings
from secateur_workers.slots import Claim, Slots


class Turn:
    """One attempt's hold on its slot."""

    def __init__(self, settings: ServiceSettings, slots: Slots, claim: Claim) -> None:
        self._slots, self._claim, self._grace = slots, claim, 2 * settings.tick_seconds
        self._ends = time.monotonic() + settings.turn_seconds
        self._wanted_since: float | None = None

    def is_over(self) -> bool:
        """Ask about once a second. An idle worker elsewhere first gets its chance at the rival."""
        if (now := time.monotonic()) < self._ends:
            return False
        with suppress(StoreError):
            wanted = self._slots.is_wanted(self._claim)
            self._wanted_since = (self._wanted_since or now) if wanted else None
        return self._wanted_since is not None and now > self._wanted_since + self._grace

    def is_outranked(self) -> bool:
        """For a child. Two searches take turns, or their children would do little but start up."""
        with suppress(StoreError):
            return self._slots.is_outranked(self._claim, time.monotonic() > self._ends)
        return False
