"""A subscription that rides out its broker's outages."""

from collections.abc import Callable, Sequence

import anyio

from headrace._backoff import RECONNECT
from headrace._errors import BrokerError, describe
from headrace._log import SparingLog
from headrace._message import Message
from headrace._tasks import STRAYS_AS_ERRORS
from headrace.backend import Subscription

# Sizes are not known before a fetch, and one that was too big to arrive in time must not be
# repeated as it was. So fetches start small, also after a failure, and grow as they fill.
_FIRST_FETCH = 32
_GROWTH = 2


class Link:
    """Repeats a fetch or a commit, with back-off, until it works or fails for good."""

    def __init__(
        self, subscription: Subscription, log: SparingLog, on_change: Callable[[], None]
    ) -> None:
        self._subscription = subscription
        self._log = log
        self._on_change = on_change
        self._failures: dict[str, int] = {}
        self._ceiling = _FIRST_FETCH

    @property
    def down(self) -> bool:
        """Whether the last fetch or the last commit failed."""
        return bool(self._failures)

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Up to `limit` messages, and none if the broker failed or has only just come back."""
        try:
            with STRAYS_AS_ERRORS:
                records = await self._subscription.fetch(min(limit, self._ceiling))
        except anyio.EndOfStream:
            self._succeeded("fetch")
            raise
        except Exception as error:
            self._ceiling = 1
            await self._back_off("fetch", error)
            return ()
        self._ceiling = max(self._ceiling, _GROWTH * len(records))
        if self._failures:
            self._succeeded("fetch")
        elif not records:
            await anyio.sleep(RECONNECT.initial)  # A backend that never waits must not spin us.
        return records

    async def commit(self, records: Sequence[Message]) -> bool:
        """Whether the broker took the commit."""
        try:
            with STRAYS_AS_ERRORS:
                await self._subscription.commit(records)
        except Exception as error:
            await self._back_off("commit", error)
            return False
        self._succeeded("commit")
        return True

    async def _back_off(self, action: str, error: Exception) -> None:
        expected = isinstance(error, BrokerError)
        if isinstance(error, BrokerError) and error.permanent:
            raise error
        failures = self._failures[action] = self._failures.get(action, 0) + 1
        self._log.warning(
            f"{action} failed; trying again", None if expected else error, error=describe(error)
        )
        self._on_change()
        await anyio.sleep(RECONNECT.delay(failures))

    def _succeeded(self, action: str) -> None:
        if self._failures.pop(action, 0) and not self._failures:
            self._log.info("reconnected")
            self._on_change()
