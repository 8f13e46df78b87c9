"""Telegram's published limits on sending."""

import math
import time
from collections import defaultdict, deque

from headrace.pubsub.telegram.testing._http import Refused


class FloodControl:
    """Refuses what would go over a limit. An album counts by part, except in its chat's second."""

    def __init__(self, overall_limit: tuple[int, float]) -> None:
        self._overall_limit = overall_limit
        self._sent: dict[str, deque[float]] = defaultdict(deque)

    def count(self, chat: int, parts: int) -> None:
        now = time.monotonic()
        limits = [(self._sent[f"chat {chat}"], 1, 1, 1.0)]
        limits.append((self._sent["all"], parts, *self._overall_limit))
        if chat < 0:
            limits.append((self._sent[f"group {chat}"], parts, 20, 60.0))
        for times, cost, most, seconds in limits:
            while times and times[0] <= now - seconds:
                times.popleft()
            if times and len(times) + cost > most:
                wait = math.ceil(seconds)
                raise Refused(429, f"Too Many Requests: retry after {wait}", retry_after=wait)
        for times, cost, *_ in limits:
            times.extend([now] * cost)
