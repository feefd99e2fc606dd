"""Sending the outbox: at least once, and signed as standardwebhooks.com specifies."""

import base64
import hmac
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
from sqlalchemy import Row

from secateur.spec.errors import InvalidRequestError
from secateur.store import outbox, projects, urls
from secateur.store.backends import Store

log = logging.getLogger(__name__)

_AT_ONCE = 16
_TIMEOUT_SECONDS = 15


def send_due(store: Store) -> None:
    while True:
        with store.read() as db:
            if not outbox.any_due(db):
                return
        with store.write() as db:
            messages = outbox.take(db, _AT_ONCE, seconds=4 * _TIMEOUT_SECONDS)
        if not messages:  # another API is taking them
            return
        with httpx.Client(timeout=_TIMEOUT_SECONDS) as http, ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(partial(_deliver, store, http), messages))


def _deliver(store: Store, http: httpx.Client, message: Row[Any]) -> None:
    with store.write() as db:
        headers = _headers(message, projects.webhook_secret(db, message.project))
    status = None
    try:
        # Checked again, since the operator's list may have changed. A redirect is not followed.
        address = urls.check("webhook", message.url, store.settings.allowed_urls, urls.WEB)
        with http.stream("POST", address, content=message.body, headers=headers) as response:
            status = response.status_code
        fault = None if response.is_success else f"{urls.shown(address)} answered {status}"
    except (httpx.HTTPError, InvalidRequestError) as error:
        fault = str(error) or type(error).__name__
    again = fault and status != httpx.codes.GONE and message.attempts < outbox.MAX_ATTEMPTS
    if fault:
        fate = "it will be sent again" if again else "giving up"
        log.warning("webhook %s of %s: %s; %s", message.id, message.project, fault, fate)
    with store.write() as db:
        (outbox.postpone if again else outbox.remove)(db, message)


def _headers(message: Row[Any], secret: str) -> dict[str, str]:
    timestamp, key = str(int(time.time())), base64.b64decode(secret.removeprefix("whsec_"))
    digest = hmac.digest(key, f"{message.id}.{timestamp}.{message.body}".encode(), "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
