"""Celery, on Redis or on a SQLite file. A message only wakes a worker: SQL holds the jobs."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty
from typing import Any
from urllib.parse import parse_qsl, urlencode

from celery import Celery
from kombu.transport import sqlalchemy as sql
from sqlalchemy import text

from secateur.store.database import check_sqlite
from secateur.store.errors import SettingsError, UnavailableError

log = logging.getLogger(__name__)

WAKE = "secateur.wake"

_POP = text(
    "DELETE FROM kombu_message WHERE id = (SELECT min(m.id) FROM kombu_message m"
    " JOIN kombu_queue q ON q.id = m.queue_id WHERE q.name = :queue) RETURNING payload"
)


class _SqliteChannel(sql.Channel):
    def _get(self, queue: str, timeout: float | None = None) -> Any:
        # kombu's own keeps every consumed row, and builds two ORM queries at each idle poll.
        with self.session.bind.begin() as connection:
            payload = connection.scalar(_POP, {"queue": queue})
        if payload is None:
            raise Empty
        return json.loads(payload)

    def close(self) -> None:
        super().close()
        if self._session is not None:
            self._session.close()


class SqliteTransport(sql.Transport):
    Channel = _SqliteChannel
    # Not a transport option, because kombu passes those on to `create_engine`.
    polling_interval = 0.25


def broker_queue(queue: str) -> str:
    return f"secateur.{queue}"


class Broker:
    def __init__(self, url: str) -> None:
        self.celery = Celery("secateur", set_as_current=False)
        self.celery.conf.update(
            task_ignore_result=True,
            task_publish_retry=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            worker_enable_remote_control=False,
            worker_enable_prefetch_count_reduction=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            **_transport(url),
        )

    def wake(self, queue: str, count: int = 1) -> None:
        """Ask workers to look at a queue. If this fails, the sweeper asks again later."""
        with self._connection() as connection:
            for _ in range(count):
                self.celery.send_task(WAKE, queue=broker_queue(queue), connection=connection)

    def depth(self, queue: str) -> int:
        """The wake-ups that no worker has taken yet."""
        with self._connection() as connection:
            return connection.default_channel.queue_declare(broker_queue(queue)).message_count

    def check(self) -> None:
        self.depth("check")

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            with self.celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                yield connection
        except Exception as error:  # kombu lets each transport's own errors through
            log.warning("broker: %s", error)
            raise UnavailableError("the broker is not answering") from error


def _transport(url: str) -> dict[str, Any]:
    if url.startswith(("redis://", "rediss://")):
        # Without timeouts a frozen Redis blocks for ever. Its blocking pop lasts one second.
        options = {
            "socket_timeout": 3,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
            "interval_start": 0.5,
            "interval_step": 0.5,
            "interval_max": 2,
        }
        return {"broker_url": _verifying(url), "broker_transport_options": options}
    if url.startswith(("sqlite:///", "sqla+sqlite:///")):
        check_sqlite()
        transport = f"{__name__}:SqliteTransport"
        return {"broker_url": url.removeprefix("sqla+"), "broker_transport": transport}
    raise SettingsError("SECATEUR_BROKER_URL: write redis://HOST:PORT/NUMBER or sqlite:///FILE")


def _verifying(url: str) -> str:
    """Have TLS check the certificate and its name unless told not to. kombu checks neither."""
    if not url.startswith("rediss://"):
        return url
    address, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    level = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if level not in ("required", "optional", "none"):
        raise SettingsError("SECATEUR_BROKER_URL: write ssl_cert_reqs=required, or =none")
    options = {"ssl_check_hostname": str(level != "none"), **options, "ssl_cert_reqs": level}
    return f"{address}?{urlencode(options)}"
