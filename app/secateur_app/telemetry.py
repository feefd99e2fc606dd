"""What the operator sees: a line of log for each request, and Prometheus metrics."""

import logging
import re
import secrets
import time
from collections.abc import Iterator
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from secateur.store import fleet, logs, outbox, retention
from secateur.store.backends import Store
from secateur.store.errors import StoreError
from secateur.store.jobs import QUEUES
from secateur.store.tables import is_id
from secateur_app.problems import problem

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_STATUSES = ("queued", "running", "succeeded", "failed", "cancelled")


class Meters(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Histogram(
            "secateur_http_request_seconds",
            "Time taken to answer requests",
            ["method", "route", "status"],
            buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
            registry=self.registry,
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The state of the whole deployment, read from the database at each scrape."""
        try:
            gauges = self._read()
        except StoreError:
            gauges = []
        yield from gauges
        yield GaugeMetricFamily("secateur_database_up", "1 if it answers", value=bool(gauges))

    def _read(self) -> list[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("secateur_jobs", "Stored jobs", labels=["queue", "status"])
        waits = GaugeMetricFamily(
            "secateur_oldest_queued_seconds", "Age of the oldest queued job", labels=["queue"]
        )
        stored = GaugeMetricFamily("secateur_stored_bytes", "Disk use", labels=["kind"])
        with self._store.read() as db:
            for kind, size in retention.stored_bytes(db).items():
                stored.add_metric([kind], size)
            pending = outbox.pending(db)
            census = {(row.queue, row.status): row for row in fleet.census(db)}
            for queue in QUEUES:
                for status in _STATUSES:
                    row = census.get((queue, status))
                    jobs.add_metric([queue, status], row.jobs if row else 0)
                row = census.get((queue, "queued"))
                waits.add_metric([queue], fleet.seconds_since_made(db, row.oldest) if row else 0)
            troubles = [worker.trouble for worker in fleet.alive(db)]
        alive = GaugeMetricFamily("secateur_workers", "Live workers", value=len(troubles))
        unhealthy = GaugeMetricFamily(
            "secateur_unhealthy_workers", "Those that claim no jobs", value=sum(map(bool, troubles))
        )
        unsent = GaugeMetricFamily("secateur_pending_webhooks", "Not yet delivered", value=pending)
        return [jobs, waits, alive, unhealthy, stored, unsent]


class Observer:
    """Middleware that gives each request an id, times and logs it, and turns a bug into a 500."""

    def __init__(self, app: ASGIApp, meters: Meters) -> None:
        self._app, self._meters = app, meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = _given_id(scope)
        request_id, status = given or secrets.token_hex(8).encode(), 0
        start = end = time.perf_counter()
        cited = scope["path"].removeprefix("/v1/jobs/").partition("/")[0]
        logs.request_id.set(request_id.decode())
        logs.job_id.set(cited if is_id(cited) else None)

        async def observed(message: Message) -> None:
            nonlocal status, end
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)
            end = time.perf_counter()  # not counting what a route does after its answer

        try:
            await self._app(scope, receive, observed)
        except Exception:
            log.exception("a request failed")
            if not status:
                detail = f"Secateur failed unexpectedly; its log has request {request_id.decode()}"
                await problem(500, "internal_error", detail)(scope, receive, observed)
        finally:
            self._record(scope, status, end - start, traced=given is not None)

    def _record(self, scope: Scope, status: int, seconds: float, *, traced: bool) -> None:
        method, path = scope["method"], scope["path"]
        # Labels come from closed sets, so that callers cannot grow the metrics without bound.
        route = getattr(scope.get("route"), "name", "unknown")
        known = method if method in HTTPMethod.__members__ else "other"
        self._meters.requests.labels(known, route, status).observe(seconds)
        fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 6)}
        # Polls would drown everything else.
        routine = method in ("GET", "HEAD") and status < 400 and not traced
        level = logging.DEBUG if routine else logging.INFO
        log.log(level, "%s %s %d", method, ascii(path)[1:-1], status, extra={"fields": fields})


def _given_id(scope: Scope) -> bytes | None:
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
            return value
    return None
