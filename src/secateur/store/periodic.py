"""Periodic background tasks, which survive errors such as an outage of the database."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from secateur.store.errors import StoreError

log = logging.getLogger(__name__)


@contextmanager
def every(seconds: float, chore: Callable[[], object]) -> Iterator[None]:
    """Run `chore` now and then every `seconds`, in a thread, for as long as the block lasts."""
    stopped = threading.Event()

    def repeat() -> None:
        while True:
            try:
                chore()
            except StoreError:
                pass  # logged where it was raised; the next turn tries again
            except Exception:
                log.exception("a background chore failed")
            if stopped.wait(seconds):
                return

    thread = threading.Thread(target=contextvars.copy_context().run, args=[repeat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(timeout=5)
