"""A bot's queue of updates, and `getUpdates`."""

import threading
import time
from collections import deque
from itertools import islice

import msgspec

from headrace.pubsub.telegram.testing._http import Json, Refused

_OPT_IN = {"chat_member", "message_reaction", "message_reaction_count"}
_WEBHOOK_ACTIVE = (
    "Conflict: can't use getUpdates method while webhook is active; "
    "use deleteWebhook to delete the webhook first"
)
_RIVAL = (
    "Conflict: terminated by other getUpdates request; "
    "make sure that only one bot instance is running"
)


class Queue:
    """Keeps each update until an offset above its id confirms it. Callers hold `changed`."""

    def __init__(self, changed: threading.Condition) -> None:
        self.updates: deque[tuple[int, bytes]] = deque()
        self.next_id = 100
        self.webhook = ""
        self.closed = False
        self._changed = changed
        self._allowed: list[str] = []
        self._previous: tuple[int | None, float] = (None, 0.0)
        self._waiter: object = None
        self._calm_at = 0.0

    def add(self, kind: str, content: bytes) -> int | None:
        if kind not in self._allowed if self._allowed else kind in _OPT_IN:
            return None
        number, self.next_id = self.next_id, self.next_id + 1
        update = b'{"update_id":%d,"%b":%b}' % (number, kind.encode(), content)
        self.updates.append((number, update))
        self._changed.notify_all()
        return number

    def allow(self, params: Json) -> None:
        kinds = params.get("allowed_updates")
        kinds = msgspec.json.decode(kinds) if isinstance(kinds, str) else kinds
        if isinstance(kinds, list):
            self._allowed = kinds

    def get(self, params: Json) -> bytes:
        if self.webhook:
            raise Refused(409, _WEBHOOK_ACTIVE)
        self.allow(params)
        offset = int(params.get("offset") or 0)
        limit = min(max(int(params.get("limit", 100)), 1), 100)
        timeout = min(max(int(params.get("timeout") or 0), 0), 50)
        now = time.monotonic()
        (previous, began), self._previous = self._previous, (offset, now)
        if offset == previous and now < began + 3:
            timeout = max(timeout, 3)
        if offset == previous and now < began + 0.5:
            limit = 1
        self._confirm(offset)
        if not self.updates and timeout:
            self._wait(timeout)
            self._confirm(max(offset, 0))
        return b"[%b]" % b",".join(update for _, update in islice(self.updates, limit))

    def _confirm(self, offset: int) -> None:
        updates = self.updates
        while offset < 0 and len(updates) > -offset:
            updates.popleft()
        while updates and updates[0][0] < offset <= self.next_id + 10:
            updates.popleft()

    def _wait(self, timeout: float) -> None:
        self._waiter = me = object()
        self._changed.notify_all()
        self._changed.wait_for(
            lambda: self.updates or self._waiter is not me or self.webhook or self.closed, timeout
        )
        if self.webhook:
            raise Refused(409, "Conflict: terminated by setWebhook request")
        if self._waiter is not me:
            if time.monotonic() < self._calm_at:
                self._changed.wait_for(lambda: self.closed, 3)
            else:
                self._calm_at = time.monotonic() + 3
            raise Refused(409, _RIVAL)
