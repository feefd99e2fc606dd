"""The guard: a watchdog process that kills a job whose lease is not renewed.

It is outside both the job's process group and the worker's session, so it keeps running when either
of those is killed or frozen.
"""

import faulthandler
import importlib
import os
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from secateur_workers import scratch
from secateur_workers.messages import Died, Hindered, Order

RENEWAL = 0
"""The message that renews the lease. Any other number is a signal to pass on to the job."""
PRINT_STACK = signal.SIGUSR1


def guard(order: Order, control: Connection, events: Connection, lease_seconds: float) -> None:
    """Start the job. Send its pid on `control`, and later how it ended."""
    os.setsid()
    # A service manager signals every process; the guard must be the last to go.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with tempfile.TemporaryDirectory(prefix="secateur-", ignore_cleanup_errors=True) as temporary:
        job = os.fork()
        if job == 0:
            control.close()
            _become_job(order, events, temporary)
        events.close()
        try:
            with suppress(OSError):  # both sides make the group, so that neither has to wait
                os.setpgid(job, job)
            control.send(job)
            end = _watch(job, control, lease_seconds)
        except (EOFError, OSError):
            end = Died("its worker let go of it")
        finally:
            kill_group(job)
            with suppress(ChildProcessError):
                os.waitpid(job, 0)
    with suppress(OSError):
        control.send(end)


def _watch(job: int, control: Connection, lease_seconds: float) -> Died:
    deadline = time.monotonic() + lease_seconds
    while True:
        ended, status = os.waitpid(job, os.WNOHANG)
        if ended:
            return Died(_describe(os.waitstatus_to_exitcode(status)))
        if control.poll(0.2):
            request = control.recv()
            if request == RENEWAL:
                deadline = time.monotonic() + lease_seconds
            elif request in (signal.SIGTERM, PRINT_STACK):
                os.kill(job, request)  # its helpers must live until it has answered
            else:
                os.killpg(job, request)
        elif time.monotonic() > deadline:
            return Died("its worker could not renew the lease", lapsed=True)


def _describe(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    hint = ", as happens when a machine runs out of memory" if code == -signal.SIGKILL else ""
    return f"its process was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _become_job(order: Order, events: Connection, temporary: str) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.update(order.environment)
        scratch.adopt(order.folder, temporary)
        faulthandler.enable(2)
        faulthandler.register(PRINT_STACK, 2)
        # By name, because the worker imports this module and must stay clear of torch.
        compute = importlib.import_module("secateur_workers.compute")
    except BaseException as error:
        events.send(Hindered.by(error))  # first, because printing may fail for the same reason
        traceback.print_exc()
    else:
        compute.main(order, events)
        os._exit(0)
    finally:
        os._exit(1)
