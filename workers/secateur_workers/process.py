"""A supervisor's handle on one job process."""

import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from secateur_workers.guard import PRINT_STACK, RENEWAL, guard, kill_group
from secateur_workers.launcher import Context
from secateur_workers.messages import Died, Message, Order

_PRINTING_SECONDS = 1


class JobProcess:
    """A running job and its guard. One thread calls `receive` and `close`; any may `signal`."""

    def __init__(self, context: Context, order: Order, lease_seconds: float) -> None:
        self._control, their_control = context.Pipe()
        self._events, their_events = context.Pipe()
        self._sending = threading.Lock()
        self._end: Died | None = None
        self.paused = False
        with their_control, their_events:
            arguments = (order, their_control, their_events, lease_seconds)
            self._guard = context.Process(target=guard, args=arguments)
            self._guard.start()
        self.pid: int = self._control.recv()

    def receive(self, timeout: float) -> Message | None:
        """The job's next message, or `Died` once it is gone and all that it said has been read."""
        if self._end is None and self._control in wait([self._events, self._control], timeout):
            self._await_end()
        try:
            return self._events.recv() if self._events.poll() else self._end
        except (EOFError, OSError):
            return self._await_end()

    def _await_end(self) -> Died:
        if self._end is None:
            try:
                self._end = self._control.recv()
            except (EOFError, OSError):
                kill_group(self.pid)
                self._end = Died("the process that guards it was killed")
        return self._end

    def reply(self, value: object = None) -> None:
        """Unblock a job that waits for its supervisor's reply."""
        with suppress(OSError):
            self._events.send(value)

    def renew(self) -> None:
        self.signal(RENEWAL)

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self.signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def signal(self, number: int) -> None:
        # Through the guard: as the job's parent, only it knows that the pid was not reused.
        with self._sending, suppress(OSError):
            self._control.send(int(number))

    def family(self) -> list[psutil.Process]:
        """The job process and its helpers."""
        job = psutil.Process(self.pid)
        return [job, *job.children(recursive=True)]

    def print_stack(self) -> None:
        """Have the job print where each of its threads is, even if it was stopped."""
        self.signal(PRINT_STACK)
        self.signal(signal.SIGCONT)
        time.sleep(_PRINTING_SECONDS)

    def exceeds(self, limit: int) -> bool:
        """Whether the job and its helpers together hold more than `limit` bytes."""
        with suppress(psutil.Error):
            family = self.family()
            if sum(member.memory_info().rss for member in family) > limit:
                # Resident sizes count shared pages many times. The exact figure is slow to get.
                usages = [member.memory_full_info() for member in family]
                return sum(getattr(usage, "pss", usage.uss) for usage in usages) > limit
        return False

    def close(self) -> None:
        """Kill whatever is left of the job, and wait until it is gone."""
        self.signal(signal.SIGKILL)
        self._await_end()
        with self._sending:
            self._control.close()
        self._events.close()
        self._guard.join()
