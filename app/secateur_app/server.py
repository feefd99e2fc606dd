"""`secateur serve`: the API, and unless told otherwise a worker beside it."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from secateur.spec.errors import SecateurError
from secateur.store import keys
from secateur.store.backends import Store
from secateur.store.errors import SettingsError, UnavailableError
from secateur.store.periodic import every
from secateur.store.settings import ServiceSettings
from secateur_app.access import is_loopback
from secateur_app.api import create_app

log = logging.getLogger(__name__)

_STARTUP_SECONDS = 30


def serve(store: Store, host: str, port: int, *, worker: bool) -> None:
    exposed = not is_loopback(host)
    with store.read() as db:
        if exposed and not keys.required(db):
            raise SettingsError(
                f"listening on {host} needs an API key; make one with `secateur keys create`"
            )
    with suppress(UnavailableError):
        store.broker.check()  # makes SQLite's tables before two processes could race to
    app = create_app(store, exposed=exposed)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=10,
        )
    )
    app.state.closing = lambda: server.should_exit

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again when it is done; there is still a worker to wait for.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info("Secateur is at %s", url, extra={"fields": {"url": url}})
        if worker:
            stack.enter_context(_embedded_worker(store.settings, stop))
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SettingsError(
            f"cannot listen on {host}:{port} ({reason}); choose another --host or --port"
        ) from None
    # asyncio sets this only on sockets of its own making. Without it, each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _embedded_worker(settings: ServiceSettings, stop_server: Callable[[], None]) -> Iterator[None]:
    """Keep a worker running. It stops when its input closes, as it does if we are killed."""
    # -P keeps the current folder off the path: a user's own `signal.py` must not be imported.
    command = [sys.executable, "-P", "-m", "secateur_app", "worker", "--attached"]
    command += ["--home", str(settings.home)]
    process, started = subprocess.Popen(command, stdin=subprocess.PIPE), time.monotonic()
    hopeless = False

    def revive() -> None:
        nonlocal process, started, hopeless
        status = process.poll()
        if not status:  # it runs, or was asked to stop, as by Ctrl-C
            return
        if hopeless := status > 0 and time.monotonic() < started + _STARTUP_SECONDS:
            stop_server()
            return
        log.warning("the worker exited with status %d; starting another", status)
        process.communicate()
        process, started = subprocess.Popen(command, stdin=subprocess.PIPE), time.monotonic()

    try:
        with every(settings.tick_seconds, revive):
            yield
    finally:
        try:
            process.communicate(timeout=settings.drain_seconds + 15)
        except subprocess.TimeoutExpired:
            process.kill()
    if hopeless:
        raise SecateurError("the worker could not start; the reason is above")
