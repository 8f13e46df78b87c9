"""A subscription that rides out its broker's outages."""

from collections.abc import Callable, Sequence

import anyio

from headrace._backoff import RECONNECT
from headrace._errors import BrokerError, describe
from headrace._log import SparingLog
from headrace._message import Message
from headrace.backend import Subscription


class Link:
    """Repeats a fetch or a commit, with back-off, until it works or fails for good."""

    def __init__(
        self, subscription: Subscription, log: SparingLog, on_change: Callable[[], None]
    ) -> None:
        self._subscription = subscription
        self._log = log
        self._on_change = on_change
        self._failures: dict[str, int] = {}

    @property
    def down(self) -> bool:
        """Whether the last fetch or the last commit failed."""
        return bool(self._failures)

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Up to `limit` messages, and none if the broker failed or has only just come back."""
        try:
            records = await self._subscription.fetch(limit)
        except anyio.EndOfStream:
            self._succeeded("fetch")
            raise
        except Exception as error:
            await self._back_off("fetch", error)
            return ()
        if self._failures:
            self._succeeded("fetch")
        elif not records:
            await anyio.sleep(RECONNECT.initial)  # A backend that never waits must not spin us.
        return records

    async def commit(self, records: Sequence[Message]) -> bool:
        """Whether the broker took the commit."""
        try:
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
