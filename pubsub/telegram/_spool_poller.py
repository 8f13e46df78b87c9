"""Polling into a spool, by one replica at a time.

The turn to poll is a message that is never acked, in a topic beside the spool. Every replica joins
one group there, and whichever holds that message polls. So the bus passes the turn on as it does
any message: at once when its holder leaves, and after the lease when it dies. A holder that cannot
reach Telegram leaves and joins again, in case the fault is in its own network.

Two replicas that poll for a moment do no harm. Each stores a run of updates that begins with the
oldest unconfirmed one, and the spool skips those that it has.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import anyio

from headrace import Backoff, BrokerError, Message, Subscription
from headrace.backend import HoldsLeases, SharesKeys, Start
from headrace.lowlevel import Log, background, describe
from headrace.pubsub.telegram._get_updates import GetUpdates, RivalError
from headrace.pubsub.telegram._spool import Spool
from headrace.pubsub.telegram._spool_reader import Intake

_TURN = "poller"
_REPAIR_INTERVAL = 5.0
_MOST_FAILED_CALLS = 5
_BACKOFF = Backoff(initial=0.1, maximum=2.0)


class SpoolPoller:
    """Polls for as long as any subscription is open, however busy the handlers are."""

    def __init__(self, updates: GetUpdates, spool: Spool, log: Log) -> None:
        self._updates = updates
        self._spool = spool
        self._log = log
        self._topic = f"{spool.topic}:{_TURN}"
        self._one_task = anyio.Lock()
        self._failures = self._failed_calls = 0

    @asynccontextmanager
    async def subscribe(
        self, topic: str, group: str | None, start: Start | None
    ) -> AsyncIterator[Subscription]:
        """A subscription. Each can run the polling, since they come and go in any order."""
        await self._updates.check_bot()
        async with self._spool.reading(topic, group, start) as reader, background(self._run):
            yield reader

    async def _run(self) -> None:
        intake = self._spool.intake
        await intake.begun.wait()
        async with self._one_task:
            while not self._updates.api.closed and not (intake.error and intake.error.permanent):
                try:
                    await self._take_a_turn(intake)
                except anyio.EndOfStream:  # The bus has closed, or the group was deleted.
                    await anyio.sleep(_BACKOFF.maximum)
                except BrokerError as error:
                    await self._failed(intake, error)

    async def _take_a_turn(self, intake: Intake) -> None:
        async with self._spool.bus.subscribe(self._topic, group=_TURN) as queue:
            if isinstance(queue, SharesKeys):
                queue.order_by(lambda message: message.key, lambda: 1)
            async with background(self._keep_a_turn_stored, lambda: _stand_by(intake)):
                while not (held := await queue.fetch(1)):
                    pass

            def is_ours() -> bool:
                if isinstance(queue, HoldsLeases):
                    queue.withdraw_expired()
                return not held[0].withdrawn and not self._updates.api.closed

            self._log.info("this process polls for the bot")
            offset = self._failed_calls = 0
            while is_ours():
                try:
                    offset = await self._poll(offset)
                except BrokerError as error:
                    if not is_ours():
                        return
                    # A rival may hold a newer turn, if the bus has lost its data. Leaving tells.
                    if error.permanent or isinstance(error, RivalError):
                        raise
                    is_limited = self._updates.not_before > monotonic()
                    if self._failed_calls >= _MOST_FAILED_CALLS and not is_limited:
                        raise
                    await self._failed(intake, error)
                else:
                    self._failures = 0
                    intake.report(None)

    async def _poll(self, offset: int) -> int:
        """Store the next updates. Returns the offset that confirms them, or 0 if none came."""
        if (wait := self._updates.not_before - monotonic()) > 0:
            await anyio.sleep(wait)
        self._failed_calls += 1
        # After a failure the call does not linger, so that its success is known at once.
        shown = await self._updates.call(offset, self._spool.kinds, waits=not self._failures)
        self._failed_calls = 0
        if not shown:
            return 0  # It hides no id, and after a quiet week the next may be lower.
        await self._spool.store(shown)
        return shown[-1].id + 1

    async def _keep_a_turn_stored(self) -> None:
        """Make the message if it is missing, as at first, or after Redis has lost its data."""
        while True:
            with suppress(BrokerError):  # The fetch beside this meets it too.
                backlog = await self._spool.bus.backlog(self._topic, _TURN)
                if backlog is None or not (backlog.waiting or backlog.pending):
                    turn = Message(uuid=_TURN, key=_TURN)
                    await self._spool.spools.publish_once(
                        self._topic, turn, remember=_REPAIR_INTERVAL
                    )
            await anyio.sleep(_REPAIR_INTERVAL)

    async def _failed(self, intake: Intake, error: BrokerError) -> None:
        if self._updates.api.closed:
            return
        self._failures += 1
        self._log.warning("polling into the spool failed", error=describe(error))
        intake.report(error)
        await anyio.sleep(_BACKOFF.delay(self._failures))


async def _stand_by(intake: Intake) -> None:
    """If the turn does not come soon, another replica polls, and this one's error is over."""
    await anyio.sleep(_BACKOFF.maximum)
    intake.report(None)
