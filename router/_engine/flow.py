"""A subscription's messages, from fetch to commit.

    fetch -> window -> lanes -> take() ... settle() -> commit
                         ^--- back-off <---'

`fill` fetches while the window has room, and puts each message in the lanes of its keys. Whoever
makes the calls, a handler's workers or a `consume` loop, gets a fresh copy of the oldest message
that may start from `take`, and ends that attempt with `settle`. An ack frees the keys and queues
the commit. Anything else keeps the keys blocked, and the message comes back after a back-off. At
any moment the backend may withdraw a message, which is then neither started nor committed. It does
so too with those that are handed back to it.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import cast

import anyio
from structlog.contextvars import bound_contextvars

from headrace._context import Context, by_key
from headrace._engine.broker import Broker
from headrace._engine.held import Held
from headrace._engine.lanes import Lanes
from headrace._engine.redelivery import Redelivery
from headrace._engine.tasks import Tasks
from headrace._engine.window import Window
from headrace._loops import EventLoop, Notifier
from headrace._message import REQUEUED_FOR, Message
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import HoldsLeases, ReportsStalls, SharesKeys, SharesWindow, Subscription
from headrace.backend._batching import Batcher

_LEASE_CHECK_INTERVAL = 0.01
_SMALL_BATCH = 64
# A commit costs as much as ten quick calls, so under a backlog small ones are spaced out.
_COMMIT_INTERVAL = 0.001
_STALL_AFTER = 0.5

_WITHDRAWN = Message()  # Takes a withdrawn message's place in the lanes, so that it can be freed.
_WITHDRAWN.withdraw()


class Flow:
    """Holds the fetched messages, says which may start, and commits or redelivers each.

    Args:
        on_runnable: Called when a message may have become able to start.
        on_health: Called when `stalled` or `broker.down` may have changed.
        settles_nacks: A nack takes effect at once. Otherwise it waits for `settle`, so that a
            message cannot come back while the call that nacked it is still running.
    """

    def __init__(
        self,
        context: Context,
        subscription: Subscription,
        *,
        on_runnable: Callable[[], None],
        on_health: Callable[[], None] = lambda: None,
        settles_nacks: bool = False,
    ) -> None:
        shares_keys = context.group is not None and isinstance(subscription, SharesKeys)
        self.window = Window(context.concurrency, context.prefetch, shares_keys=shares_keys)
        self.broker = Broker(subscription, context.log, on_health)
        self.paused = self.stalled = False
        self.received = self.acked = self.nacked = 0
        on_leaving = (lambda: self._commits.add(None, None)) if shares_keys else None
        self._lanes: Lanes[Held] = Lanes()
        self.redelivery = Redelivery(
            context, subscription, self.window, self._lanes, on_runnable, on_leaving
        )
        self._context = context
        self._on_runnable = on_runnable
        self._on_health = on_health
        self._settles_nacks = settles_nacks
        self._leases = subscription if isinstance(subscription, HoldsLeases) else None
        self._next_lease_check = 0.0
        self._loop = EventLoop()
        self._changed = Notifier()
        self._tasks = Tasks()
        self._commits: Batcher[None, Held | None] = Batcher(self._commit, self._tasks.start)
        self._open = True
        if isinstance(subscription, SharesWindow):
            subscription.share_window(self.window.free)
        if isinstance(subscription, ReportsStalls):
            subscription.report_stalls(self._source_stalled)
        if shares_keys and context.order_by is not None:
            cast(SharesKeys, subscription).order_by(context.shared_key_of, self._key_share)

    @property
    def context(self) -> Context:
        """The handler's, or the `consume` loop's."""
        return self._context

    @property
    def runnable(self) -> int:
        """How many messages may start now."""
        return self._lanes.runnable if self.window.outputs_fit and not self.paused else 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Settle and commit during the block. Leaving it waits until all acks are committed."""
        async with self.redelivery.running():
            try:
                async with self._tasks.running():
                    yield
                    self.redelivery.hand_back_long_waits()
            finally:
                self._open = False

    async def fill(self) -> None:
        """Keep the window filled. Returns if the source ends and all it gave is done with."""
        was_filled = False
        while True:
            if was_filled and self.window.over_half and self._has_idle_worker():
                self.redelivery.make_room()
            if limit := 0 if self.paused else self.window.room(self._lanes.runnable):
                # In an outage, room for one more to be tried is no recovery.
                if not (
                    self.redelivery.in_outage and self.window.held >= self.window.capacity // 2
                ):
                    self._set_stalled(False)
                if (fetched := await self.broker.fetch(limit)) is None:
                    break
                count, was_filled = self._admit(fetched), self.window.full
                # Under a backlog the calls overlap the next fetch. Otherwise it would delay them.
                if count < _SMALL_BATCH:
                    await anyio.lowlevel.checkpoint()
                del fetched  # or it would outlive its commit while the next fetch waits
            elif self.window.full and not self.paused:
                await self._watch_for_stall()
            else:
                await self._changed.wait()
        await self._changed.until(lambda: not self.window.held)

    def pause(self, paused: bool) -> None:
        """Stop or resume fetching and starting calls."""
        self.paused = paused
        self.recheck()

    def recheck(self) -> None:
        """See whether a fetch or a call can start, since the window or the pause has changed."""
        if self.window.full or self.window.room(self._lanes.runnable):
            self._changed.notify()
        self._on_runnable()

    def take(self, now: float) -> Message | None:
        """Begin an attempt at the oldest message that may start. `now` is `time.monotonic()`."""
        if now >= self._next_lease_check and self._leases is not None:
            self._next_lease_check = now + _LEASE_CHECK_INTERVAL
            self._leases.withdraw_expired()
        lanes = self._lanes
        while lanes.runnable and not self.paused and self.window.outputs_fit:
            held = lanes.pop()
            if held.is_for_others and held.unacked:
                self._queue_commit(held)
            if not held.unacked:
                lanes.release(held)
                self._changed.notify()
                continue
            held.started = True
            held.current = message = held.fetched._for_attempt()
            held.stays, held.includes = False, 0
            if held.failures:
                message.attempt = held.failures + 1
                message.last_error = held.last_error
            return message
        return None

    def decided(self, message: Message) -> None:
        """Act on a call of `ack` or `nack`, from any thread."""
        if message._acked or self._settles_nacks:
            self._loop.call(self.settle, message)

    def settle(self, message: Message, error: Exception | None = None) -> None:
        """End an attempt: acked unless there is an `error`, or the message decided otherwise."""
        held: Held = message._delivery  # type: ignore[assignment]
        if not self._open:
            return
        if message._default_to(error is None and held.unacked) and error is not None:
            log = self._context.log
            log.error("failed after its ack, so it is not retried", error, uuid=message.uuid)
        if first := held.current is message:
            held.current = None
        if message._callbacks:
            self._tasks.start(self._call_back, message, held if first else None, error)
        elif first:
            self._conclude(held, message, error)

    def withdraw(self, held: Held, cancel: bool) -> None:
        """Give up a message. Its keys stay blocked until a call that is running has ended."""
        held.fetched._withdrawn = True
        if not held.unacked:
            return
        held.unacked = False
        held.fetched._delivery = held.last_error = None
        if not held.started:
            held.fetched = _WITHDRAWN
        self.window.withdraw(held.size)
        self.redelivery.end(held)
        if cancel and held.call is not None and held.current and not held.current._acked:
            self._loop.call(held.call.cancel)
        self._changed.notify()

    def _key_share(self) -> int:
        # Past its share a key's messages are overtaken, which would cost their other keys' order.
        return self.window.key_share() if self._context.order_by is by_key else self.window.capacity

    def _admit(self, fetched: Sequence[Message]) -> int:
        keys_of, group, add = self._context.keys_of, self._context.group, self._lanes.add
        count = size = 0
        for message in fetched:
            if message._withdrawn:
                continue
            held = Held(self, message)
            count += 1
            size += held.size
            # The mark is taken off, or an output that copies the metadata would be passed over.
            if message._metadata and message._metadata.pop(REQUEUED_FOR, group) != group:
                held.is_for_others = True
            try:
                add(held, keys_of(message))
            except Exception as error:
                log = self._context.log
                log.error("order_by failed; using the message's key", error, uuid=message.uuid)
                add(held, (message.key,) if message.key else ())
        self.received += count
        self.window.admit(count, size)
        self._on_runnable()
        return count

    async def _call_back(
        self, message: Message, held: Held | None, error: Exception | None
    ) -> None:
        callbacks, message._callbacks = message._callbacks, None
        with bound_contextvars(uuid=message.uuid):
            for callback in callbacks or ():
                try:
                    with CatchUnexpectedCancel():
                        if inspect.isawaitable(result := callback(bool(message._acked))):
                            await result
                except Exception as failure:
                    log = self._context.log
                    log.error("an on_settled callback failed", failure, uuid=message.uuid)
        if held is not None:
            self._conclude(held, message, error)

    def _conclude(self, held: Held, message: Message, error: Exception | None) -> None:
        if acked := held.unacked and message._acked is True:
            self.acked += 1
            self._queue_commit(held)
            if held.includes and not held.poisoned:
                for each in held.included():
                    self.acked += 1
                    each.started = True
                    self._queue_commit(each)
            if self.stalled:
                self._set_stalled(False)
            if self.redelivery.failing and not held.poisoned:
                self.redelivery.failing.clear()
        elif held.unacked:
            self.nacked += 1
            held.started = False
            self.redelivery.schedule(held, message, error)
        if held.keys and not held.unacked:
            self._lanes.release(held)
            self._on_runnable()
        if self._context.observers:
            self._context.tell_observers("settled", message, acked)

    def _queue_commit(self, held: Held) -> None:
        held.unacked = False
        self.window.ack()
        self._commits.add(None, held)

    async def _commit(self, _key: None, queued: list[Held | None]) -> None:
        """Commit, and then hand back: a key's acks must reach the backend before the key does."""
        batch, leaving = list(filter(None, queued)), self.redelivery.take_leaving()
        self._changed.notify()  # The acks have made room.
        await self.broker.commit([held.fetched for held in batch])
        if leaving:
            await self.broker.hand_back(list(leaving.values()))
            self.redelivery.refused = not any(each.message._withdrawn for each in leaving.values())
            for held in leaving:
                self.redelivery.left(held)
        size = 0
        for held in batch:
            size += held.size
            # Breaks the cycles, so that payloads do not wait for the garbage collector.
            held.fetched._delivery = held.last_error = None
        self.window.commit(len(batch), size)
        self._changed.notify()
        if self.runnable and len(batch) < _SMALL_BATCH:
            await anyio.sleep(_COMMIT_INTERVAL)

    async def _watch_for_stall(self) -> None:
        window, acked = self.window, self.acked
        with anyio.move_on_after(_STALL_AFTER):
            await self._changed.until(lambda: self.acked != acked or not window.full)
            return
        if not self._has_idle_worker() or self.redelivery.make_room():
            return
        if not self.redelivery.hand_back_followers() and not self.stalled:
            self._context.log.warning(
                "stalled: the window is full and no message in it can start",
                key=self._lanes.longest_blocked_key(),
                held=window.held,
                unpublished=window.unpublished,
                hint="a message keeps failing or its call hangs: see PoisonQueue and Timeout",
            )
            self._set_stalled(True)

    def _source_stalled(self, every_source: bool) -> None:
        if not self._has_idle_worker() or self.redelivery.make_room():
            return
        if every_source and not self.redelivery.hand_back_followers():
            self._set_stalled(True)

    def _has_idle_worker(self) -> bool:
        """With every worker in a call it is busy, however long those take."""
        window = self.window
        return not self.runnable and window.running < window.concurrency and not self.paused

    def _set_stalled(self, stalled: bool) -> None:
        if self.stalled != stalled:
            self.stalled = stalled
            self._changed.notify()
            self._on_health()
