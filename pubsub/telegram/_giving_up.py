"""When a bot that has no spool gives up on an update. No I/O.

By default it tells a bad update from a bad day. An update is bad if later ones succeed while it
goes on failing. But when an outage begins, later ones have just succeeded too. So those count only
while few others have begun to fail since the last success.
"""

from collections import deque
from dataclasses import dataclass
from types import EllipsisType

from headrace.pubsub.telegram._offset import WINDOW

GiveUpAfter = int | EllipsisType | None

KEPT_FOR = 600.0

_LEAST_FAILURES = 5
_LEAST_ALONE = 2  # One may be an attempt that began before an outage ended.
_SUCCESSES_PER_FAILURE = 25


@dataclass(slots=True)
class _Record:
    since: float
    successes_before: int
    failures: int = 0
    alone: int = 0  # failures while later updates were succeeding


class Failures:
    """The updates that are failing for one subscription, by id."""

    def __init__(self, give_up_after: GiveUpAfter) -> None:
        self._limit = give_up_after
        self._failing: dict[int, _Record] = {}
        self._succeeded: deque[int] = deque(maxlen=WINDOW)
        self._successes = 0

    def succeeded(self, update_id: int) -> None:
        """Note an ack."""
        self._failing.pop(update_id, None)
        self._succeeded.append(update_id)
        self._successes += 1

    def ends_with(self, update_id: int, now: float, *, hopeless: bool, blocks: bool) -> bool:
        """Note a failure, and say whether to give up. `blocks`: whether it holds up the bot."""
        if self._limit is None:
            return False
        record = self._failing.setdefault(update_id, _Record(now, self._successes))
        record.failures += 1
        if isinstance(self._limit, int):
            is_over = record.failures >= self._limit
        else:
            record.alone = record.alone + 1 if self._fails_alone(update_id) else 0
            is_bad = record.failures >= _LEAST_FAILURES and record.alone >= _LEAST_ALONE
            is_over = (blocks and is_bad) or now - record.since >= KEPT_FOR
        if is_over or hopeless:
            del self._failing[update_id]
        return is_over or hopeless

    def _fails_alone(self, update_id: int) -> bool:
        later = sum(other > update_id for other in self._succeeded)
        newly_failing = sum(
            other != update_id and record.successes_before == self._successes
            for other, record in self._failing.items()
        )
        return later > _SUCCESSES_PER_FAILURE * newly_failing
