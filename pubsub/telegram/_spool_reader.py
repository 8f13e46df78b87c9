"""A subscription to a spool: the bus's own, with all its abilities, for one kind of update."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import anyio

from headrace import BrokerError, Message, Subscription
from headrace.backend import HandBack, SharesKeys, Wrapper, retry
from headrace.lowlevel import Log, Notifier
from headrace.pubsub.telegram._updates import EVERY_KIND, read_update

_MOST_SKIPPED = 1000


class Intake:
    """What passes between a spool's readers and whatever fills it.

    Attributes:
        begun: Set at the first fetch, which shows that all of a router's handlers have subscribed.
        error: Why updates are not getting into the spool, if they are not.
        ended: Whether the subscriber has closed.
    """

    def __init__(self) -> None:
        self.begun = anyio.Event()
        self.error: BrokerError | None = None
        self.ended = False
        self._waiting: set[anyio.CancelScope] = set()

    def report(self, error: BrokerError | None) -> None:
        """Say how the last try at filling the spool went."""
        if error is not self.error:
            self.error = error
            self._interrupt()

    def end(self) -> None:
        """End the readers, whose bus may stay open for its other users."""
        self.ended = True
        self._interrupt()

    @contextmanager
    def until_news(self) -> Iterator[None]:
        """Leave the block when `error` or `ended` changes."""
        with anyio.CancelScope() as scope:
            self._waiting.add(scope)
            try:
                yield
            finally:
                self._waiting.remove(scope)

    def _interrupt(self) -> None:
        for scope in self._waiting:
            scope.cancel()


class SpoolReader(Wrapper):
    """Its `fetch` also raises the intake's errors, so that the handler's state shows them."""

    def __init__(self, inner: Subscription, kind: str, intake: Intake, log: Log) -> None:
        super().__init__(inner)
        self._inner = inner
        self._kind = kind
        self._intake = intake
        self._log = log
        self._skipped: list[Message] = []
        self._changed = Notifier()
        self._committing = anyio.Lock(fast_acquire=True)
        self._has_raised = False
        if isinstance(inner, SharesKeys):
            self.hand_back = partial(self._hand_back, inner.hand_back)

    async def fetch(self, limit: int) -> Sequence[Message]:
        intake = self._intake
        intake.begun.set()
        if intake.ended:
            raise anyio.EndOfStream
        has_raised, self._has_raised = self._has_raised, False
        # Between two errors the spool gets a turn, so that what is stored is handled meanwhile.
        if (intake.error is not None) == has_raised and not getattr(intake.error, "permanent", 0):
            with intake.until_news():
                return await self._fetch_own_kind(limit)
        if (error := intake.error) is None:
            return []
        self._has_raised = True
        raise BrokerError(str(error), permanent=error.permanent)

    async def commit(self, messages: Sequence[Message]) -> None:
        async with self._committing:
            await self._commit(messages)

    async def keep_skipping(self) -> None:
        """Ack the updates of other kinds, without making a fetch wait for that."""

        def failed(error: BrokerError, _failures: int) -> None:
            self._log.warning("could not pass over updates; trying again", error=str(error))

        while await self._changed.until(lambda: self._skipped):
            await retry(partial(self.commit, ()), failed)

    async def _fetch_own_kind(self, limit: int) -> list[Message]:
        while True:
            await self._changed.until(lambda: len(self._skipped) < _MOST_SKIPPED)
            fetched, wanted = await self._inner.fetch(limit), []
            for message in fetched:
                update = read_update(message.payload)
                if self._kind not in (EVERY_KIND, update and update.kind):
                    self._skipped.append(message)
                    continue
                wanted.append(message)
                if update is not None and (sent_at := update.event.sent_at):
                    message.published_at = sent_at
            if self._skipped:
                self._changed.notify()
            if wanted or not fetched:
                return wanted

    async def _hand_back(
        self, hand_back: Callable[[Sequence[HandBack]], Awaitable[None]], keys: Sequence[HandBack]
    ) -> None:
        async with self._committing:
            await self._commit(())  # A key's acks must reach the bus before the key does.
            if ours := [each for each in keys if not each.message.withdrawn]:
                await hand_back(ours)

    async def _commit(self, messages: Sequence[Message]) -> None:
        count = len(self._skipped)
        if ours := [each for each in (*self._skipped, *messages) if not each.withdrawn]:
            await self._inner.commit(ours)
        del self._skipped[:count]
        self._changed.notify()
