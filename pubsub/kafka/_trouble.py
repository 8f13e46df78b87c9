"""The failures of a subscription's background tasks, kept for `fetch` to raise."""

from collections.abc import Callable, Hashable

import anyio

from headrace import BrokerError
from headrace.pubsub.kafka._cluster import RETRY
from headrace.pubsub.kafka._protocol import is_transient

_TRANSIENT_FAILURES = 7  # about two seconds' worth


class Trouble:
    """The latest error of each activity that is failing."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._failures: dict[Hashable, tuple[int, BrokerError]] = {}

    @property
    def error(self) -> BrokerError | None:
        """The error to report, if any. A transient one counts only once it has lasted."""
        lasting = [
            error
            for failures, error in self._failures.values()
            if failures > _TRANSIENT_FAILURES or not is_transient(error)
        ]
        if not lasting:
            return None
        worst = max(lasting, key=lambda error: error.permanent)
        # A new one each time, since an exception's traceback grows with every raise.
        return BrokerError(str(worst), permanent=worst.permanent)

    async def back_off(self, activity: Hashable, error: BrokerError) -> None:
        """Note a failure, and wait until the activity may be tried again."""
        failures = self._failures.get(activity, (0, error))[0] + 1
        self._failures[activity] = (failures, error)
        self._on_change()
        await anyio.sleep(RETRY.delay(failures))

    def clear(self, activity: Hashable) -> None:
        """Note that the activity works, or is no longer needed."""
        if self._failures.pop(activity, None):
            self._on_change()
