"""Fetching and committing through a broker's outages."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import anyio

from headrace._errors import BrokerError, describe
from headrace._log import Log
from headrace._message import Message
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import HandBack, SharesKeys, Subscription, retry

T = TypeVar("T")

# Sizes are not known before a fetch, and one that was too big to arrive in time must not be
# repeated as it was. So fetches start small, also after a failure, and grow as they fill.
_FIRST_FETCH = 32
_GROWTH = 2
_PAUSE_AFTER_NOTHING = 0.05


class Broker:
    """Repeats a fetch or a commit, with back-off, until it works or fails for good."""

    def __init__(self, subscription: Subscription, log: Log, on_change: Callable[[], None]) -> None:
        self._subscription = subscription
        self._log = log
        self._on_change = on_change
        self._failing: set[str] = set()
        self._ceiling = _FIRST_FETCH

    @property
    def down(self) -> bool:
        """Whether the last fetch or the last commit failed."""
        return bool(self._failing)

    async def fetch(self, limit: int) -> Sequence[Message] | None:
        """Up to `limit` messages, perhaps none; or None if no more can ever come."""

        async def fetch() -> Sequence[Message] | None:
            ceiling, self._ceiling = self._ceiling, 1
            try:
                fetched = await self._subscription.fetch(min(limit, ceiling))
            except anyio.EndOfStream:
                return None
            self._ceiling = max(ceiling, _GROWTH * len(fetched))
            if not fetched and "fetch" not in self._failing:
                await anyio.sleep(_PAUSE_AFTER_NOTHING)  # A backend that never waits must not spin.
            return fetched

        return await self._keep_trying("fetch", fetch)

    async def commit(self, messages: Sequence[Message]) -> None:
        """Commit those of the messages that have not been withdrawn by then."""

        async def commit() -> None:
            if ours := [message for message in messages if not message._withdrawn]:
                await self._subscription.commit(ours)

        await self._keep_trying("commit", commit)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Hand back those of the keys that have not been withdrawn by then."""

        async def hand_back() -> None:
            if ours := [each for each in keys if not each.message._withdrawn]:
                await cast(SharesKeys, self._subscription).hand_back(ours)

        await self._keep_trying("commit", hand_back)

    async def _keep_trying(self, action: str, step: Callable[[], Awaitable[T]]) -> T:
        result = await retry(partial(_as_broker_error, step), partial(self._failed, action))
        if action in self._failing:
            self._failing.remove(action)
            if not self._failing:
                self._log.info("reconnected")
                self._on_change()
        return result

    def _failed(self, action: str, error: BrokerError, _failures: int) -> None:
        bug = error.__cause__ if isinstance(error, _UnexpectedError) else None
        self._log.warning(f"{action} failed; trying again", bug, error=describe(bug or error))
        self._failing.add(action)
        self._on_change()


class _UnexpectedError(BrokerError):
    """Its cause is another kind of error that a backend raised. That is retried too."""


async def _as_broker_error(step: Callable[[], Awaitable[T]]) -> T:
    try:
        with CatchUnexpectedCancel():
            return await step()
    except BrokerError:
        raise
    except Exception as error:
        raise _UnexpectedError(describe(error)) from error
