"""Delivering updates to a webhook: each chat's one at a time, and again until one is accepted."""

import threading
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import msgspec

from headrace.pubsub.telegram.testing._http import Json
from headrace.pubsub.telegram.testing._queue import Queue

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass
class _Delivery:
    chat: object
    due: float = 0.0
    failures: int = 0
    under_way: bool = False


class Webhook:
    """Posts only to a plain HTTP address on loopback. Callers hold `changed`."""

    def __init__(self, queue: Queue, changed: threading.Condition) -> None:
        self.last_error: Json = {}
        self._queue = queue
        self._changed = changed
        self._secret = ""
        self._connections = 40
        self._deliveries: dict[int, _Delivery] = {}
        self._dispatcher: threading.Thread | None = None

    def set(self, params: Json) -> None:
        """Follow a `setWebhook`, or a `deleteWebhook`, which has no URL."""
        self._queue.webhook = params.get("url", "")
        self._queue.allow(params)
        if str(params.get("drop_pending_updates")).lower() in ("true", "1"):
            self._queue.updates.clear()
        self._secret = params.get("secret_token", "")
        self._connections = min(max(int(params.get("max_connections", 40)), 1), 100)
        if self._dispatcher is None and self._is_on_loopback():
            self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
            self._dispatcher.start()
        self._changed.notify_all()

    def _is_on_loopback(self) -> bool:
        url = urlsplit(self._queue.webhook)
        return url.scheme == "http" and url.hostname in _LOOPBACK

    def _dispatch(self) -> None:
        with self._changed:
            while not self._queue.closed:
                self._changed.wait(self._start_due() if self._is_on_loopback() else None)

    def _start_due(self) -> float | None:
        """Returns the seconds until the next retry, if any is waiting."""
        free = self._connections - sum(each.under_way for each in self._deliveries.values())
        chats, waits = set(), []
        for number, update in self._queue.updates:
            if free <= 0:
                break
            if (delivery := self._deliveries.get(number)) is None:
                delivery = self._deliveries[number] = _Delivery(_queue_of(number, update))
            if delivery.chat not in chats and not delivery.under_way:
                if (wait := delivery.due - time.monotonic()) > 0:
                    waits.append(wait)
                else:
                    delivery.under_way, free = True, free - 1
                    details = self._queue.webhook, self._secret, number, update
                    threading.Thread(target=self._deliver, args=details, daemon=True).start()
            chats.add(delivery.chat)
        return min(waits, default=None)

    def _deliver(self, url: str, secret: str, number: int, update: bytes) -> None:
        error, retry_after = _post(url, secret, update)
        with self._changed:
            if error is None:
                del self._deliveries[number]
                if (number, update) in self._queue.updates:
                    self._queue.updates.remove((number, update))
            else:
                self.last_error = {"last_error_date": int(time.time()), "last_error_message": error}
                delivery = self._deliveries[number]
                back_off = min(2**delivery.failures, 60) if delivery.failures else 0
                delivery.due = time.monotonic() + (retry_after or back_off)
                delivery.failures += 1
                delivery.under_way = False
            self._changed.notify_all()


def _queue_of(number: int, update: bytes) -> object:
    """Messages queue by chat, and queries by user. So a button can overtake a message."""
    try:
        _, content = msgspec.json.decode(update).values()
        return ("chat", content["chat"]["id"]) if "chat" in content else content["from"]["id"]
    except (ValueError, msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return ("alone", number)


def _post(url: str, secret: str, update: bytes) -> tuple[str | None, int]:
    """Why the webhook did not accept the update, and its `Retry-After`."""
    headers = {"Content-Type": "application/json"}
    if secret:
        headers["X-Telegram-Bot-Api-Secret-Token"] = secret
    parts = urlsplit(url)
    path = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
    try:
        with closing(HTTPConnection(parts.hostname or "", parts.port or 80, timeout=60)) as link:
            link.request("POST", path, update, headers)
            response = link.getresponse()
            response.read()
    except (OSError, ValueError, HTTPException) as error:
        return str(error), 0
    if 200 <= response.status < 300:
        return None, 0
    wait = response.getheader("Retry-After", "")
    reason = f"Wrong response from the webhook: {response.status} {response.reason}"
    return reason, min(int(wait), 3600) if wait.isdecimal() else 0
