"""Polling into a spool, by one replica at a time.

The turn to poll is a record in the spool's store, which its holder renews. It passes on soon after
the holder leaves, and after the lease if the holder dies. A holder that cannot reach Telegram gives
it up, in case the fault is in its own network.

Two replicas that poll for a moment do no harm. Each stores a run of updates that begins with the
oldest unconfirmed one, and the spool skips those that it has.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from headrace import Backoff, BrokerError, Message, Subscription
from headrace.backend import Change, Lease, Start, release
from headrace.lowlevel import Log, background, describe
from headrace.pubsub.telegram._get_updates import GetUpdates, RivalError
from headrace.pubsub.telegram._spool import Spool

_TURN = "poller"
_DEFAULT_LEASE = 30.0
_STANDBY_INTERVAL = 0.5
_MOST_FAILED_CALLS = 5
_BACKOFF = Backoff(initial=0.1, maximum=2.0)


class Poller:
    """Polls for as long as any subscription is open, however busy the handlers are."""

    def __init__(self, updates: GetUpdates, spool: Spool) -> None:
        self._updates = updates
        self._spool = spool
        self._lease: float = getattr(spool.bus, "lease", _DEFAULT_LEASE)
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
        intake, holder = self._spool.intake, os.urandom(8).hex().encode()
        log = Log(bot=self._spool.bot_id)
        await intake.begun.wait()
        async with self._one_task:
            while not self._updates.api.closed and not (intake.error and intake.error.permanent):
                try:
                    found = await self._spool.records.read_records(self._spool.topic, [_TURN])
                    if (current := found.values.get(_TURN)) in (None, holder):
                        await self._take_turn(current, holder, log)
                    else:
                        intake.report(None)  # Another replica polls, so this one's error is over.
                        await anyio.sleep(_STANDBY_INTERVAL)
                except BrokerError as error:
                    await self._failed(error, log)

    async def _take_turn(self, current: bytes | None, holder: bytes, log: Log) -> None:
        polling = anyio.CancelScope()
        lease: Lease[str] = Lease(self._lease, gave_up=lambda _: polling.cancel())
        lease.held[_TURN] = Message()

        async def replace(expected: bytes | None) -> bool:
            change = Change(expect={_TURN: expected}, put={_TURN: holder}, ttl=self._lease)
            return await self._spool.write(change)

        async def renew() -> None:
            if not await replace(holder):
                lease.give_up([_TURN])

        asked_at = monotonic()
        try:
            if await replace(current):
                lease.renewed(asked_at)
                log.info("this process polls for the bot")
                async with lease.kept(renew):
                    with polling:
                        await self._keep_polling(log)
        finally:
            await release(lambda: self._spool.write(Change(expect={_TURN: holder}, delete=[_TURN])))

    async def _keep_polling(self, log: Log) -> None:
        offset = self._failed_calls = 0
        while not self._updates.api.closed:
            try:
                offset = await self._poll(offset)
            except BrokerError as error:
                # A rival may hold a newer turn, if the store has lost its data. Leaving tells.
                if error.permanent or isinstance(error, RivalError):
                    raise
                is_limited = self._updates.not_before > monotonic()
                if self._failed_calls >= _MOST_FAILED_CALLS and not is_limited:
                    raise
                await self._failed(error, log)
            else:
                self._failures = 0
                self._spool.intake.report(None)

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
        await self._spool.add(shown)
        return shown[-1].id + 1

    async def _failed(self, error: BrokerError, log: Log) -> None:
        if not self._updates.api.closed:
            self._failures += 1
            log.warning("polling into the spool failed", error=describe(error))
            self._spool.intake.report(error)
            await anyio.sleep(_BACKOFF.delay(self._failures))
