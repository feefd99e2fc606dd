"""Telling a job process that is stuck from one that computes, reads or downloads in silence."""

import time
from contextlib import suppress

import psutil

from secateur_workers.process import JobProcess

_IDLE_SHARE = 0.01
"""Of one core. A stuck job's loaders and monitors still wake now and then."""

_OPEN = (psutil.CONN_ESTABLISHED, psutil.CONN_SYN_SENT, psutil.CONN_NONE)  # the last is for DNS


class Activity:
    """Watches the CPU time of a job and its helpers. Ask it about once a second."""

    def __init__(self, process: JobProcess, seconds: float) -> None:
        self._process, self._seconds = process, seconds
        self._active_at, self._cpu_seconds = time.monotonic(), 0.0

    def is_stuck(self, silence: float) -> bool:
        """Whether it has been silent and idle for `seconds`, and waits for no disk or server."""
        now = time.monotonic()
        with suppress(psutil.Error):  # one of them has just ended
            family = self._process.family()
            cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in family)
            worked = abs(cpu_seconds - self._cpu_seconds) > _IDLE_SHARE * self._seconds
            if not worked and not any(m.status() == psutil.STATUS_DISK_SLEEP for m in family):
                if min(silence, now - self._active_at) < self._seconds:
                    return False
                if not _calls_a_server(family):
                    return True
            self._active_at, self._cpu_seconds = now, cpu_seconds
        return False


def _calls_a_server(family: list[psutil.Process]) -> bool:
    """Connections among them, as in training on several processes, do not count."""
    connections = [each for member in family for each in member.net_connections()]
    own = {each.laddr for each in connections}
    return any(c.raddr and c.raddr not in own and c.status in _OPEN for c in connections)
