"""A subscription's messages, from fetch to commit.

    fetch -> window -> lanes -> take() ... settle() -> commit
                         ^--- back-off <---'

Whoever takes the messages, a handler's workers or a `consume` loop, only has to settle them.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
from structlog.contextvars import bound_contextvars

from headrace._delivery import Delivery
from headrace._errors import Reject, RetryLater, Undeliverable, describe, is_hopeless
from headrace._lanes import Lanes
from headrace._link import Link
from headrace._log import SparingLog
from headrace._message import REQUEUED_FOR, Message
from headrace._source import Source
from headrace._tasks import STRAYS_AS_ERRORS, Bell, EventLoop, background, task_group
from headrace._window import Window
from headrace.backend import HoldsLeases, SharesWindow, Subscription, WatchesFailures

_SHORTEST_DELAY = 0.002  # so that no failure becomes a hot loop
_LEASE_CHECK_INTERVAL = 0.01
_STALL_AFTER = 0.5
_ERRORS_KEPT = 8
_HOW_TO_END_IT = "it comes back until it succeeds, unless a PoisonQueue takes it"


def _ignore(*_: object) -> None:
    pass


@dataclass(slots=True)
class Hooks:
    """How a flow tells its owner that a message may start, its health changed, or one settled."""

    runnable: Callable[[], None] = _ignore
    health: Callable[[], None] = _ignore
    settled: Callable[[Message, bool], None] | None = None


class Flow:
    """Holds the fetched messages, says which may start, and commits or redelivers each.

    With `settles_nacks`, a nack takes effect at once. Without, it waits for `settle`, so that a
    message cannot come back while the call that nacked it is still running.
    """

    def __init__(
        self,
        source: Source,
        subscription: Subscription,
        log: SparingLog,
        *,
        settles_nacks: bool = False,
    ) -> None:
        self.hooks = Hooks()
        self.lanes: Lanes[Delivery] = Lanes()
        self.window = Window(source.concurrency, source.prefetch)
        self.link = Link(subscription, log, lambda: self.hooks.health())
        self.changed = Bell()
        self.paused = self.stalled = False
        self.received = self.acked = self.nacked = 0
        self._source = source
        self._log = log
        self._settles_nacks = settles_nacks
        self._leases = subscription if isinstance(subscription, HoldsLeases) else None
        self._watcher = subscription if isinstance(subscription, WatchesFailures) else None
        self._next_lease_check = 0.0
        self._loop = EventLoop()
        self._to_commit: list[Delivery] = []
        self._commit_due = Bell()
        self._open = True
        if isinstance(subscription, SharesWindow):
            subscription.share_window(self.window.free)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Settle and commit during the block. Leaving it waits until all acks are committed."""
        try:
            async with background() as self._timers, task_group() as committer:
                committer.start_soon(self._commit_acked)
                async with task_group() as self._callbacks:
                    yield
                self._open = False
                self._commit_due.ring()
        finally:
            self._open = False

    async def fill(self) -> None:
        """Keep the window filled. Returns if the source ends and all it gave is done with."""
        while True:
            if limit := 0 if self.paused else self.window.room(self.lanes.runnable):
                self._set_stalled(False)
                try:
                    self._admit(await self.link.fetch(limit))
                except anyio.EndOfStream:
                    return await self.changed.until(lambda: not self.window.held)
                await anyio.lowlevel.checkpoint()
            elif self.window.full and not self.paused and not self.stalled:
                await self._watch_for_stall()
            else:
                await self.changed.wait()

    def take(self, now: float) -> Message | None:
        """Begin an attempt at the oldest message that may start. `now` is `time.monotonic()`."""
        if now >= self._next_lease_check and self._leases is not None:
            self._next_lease_check = now + _LEASE_CHECK_INTERVAL
            self._leases.withdraw_expired()
        lanes = self.lanes
        while lanes.runnable and not self.paused:
            delivery = lanes.pop()
            if delivery.held:
                return delivery.begin_attempt()
            lanes.release(delivery)
            self.changed.ring()
        return None

    def decided(self, message: Message) -> None:
        """Act on a call of `ack` or `nack`, from any thread."""
        if message._acked or self._settles_nacks:
            self._loop.call(self.settle, message)

    def settle(self, message: Message, error: Exception | None = None) -> None:
        """End an attempt: acked unless there is an `error`, or the message decided otherwise."""
        delivery = message._delivery
        if delivery is None or not self._open:
            return
        if message._acked is None:
            message._acked = error is None and delivery.held
        elif message._acked and error is not None:
            self._log.error("failed after its ack, so it is not retried", error, uuid=message.uuid)
        first = delivery.current is message
        if first:
            delivery.current = None
        if message._callbacks:
            self._callbacks.start_soon(self._call_back, message, delivery if first else None, error)
        elif first:
            self._conclude(delivery, message, error)

    def withdraw(self, delivery: Delivery) -> None:
        """Give up a message. Its keys stay blocked until a call that is running has ended."""
        delivery.record._withdrawn = True
        if not delivery.held:
            return
        delivery.held = False
        self.window.held -= 1
        self.window.bytes -= delivery.size
        delivery.record._delivery = None
        self._end_back_off(delivery)
        self.changed.ring()

    def _admit(self, records: Sequence[Message]) -> None:
        keys_of, group, add = self._source.keys_of, self._source.group, self.lanes.add
        count = size = 0
        for record in records:
            if record._withdrawn:
                continue
            delivery = Delivery(self, record)
            count += 1
            size += delivery.size
            # The mark is taken off, or an output that copies the metadata would be passed over.
            if record.metadata and record.metadata.pop(REQUEUED_FOR, group) != group:
                self._queue_commit(delivery)
                continue
            try:
                add(delivery, keys_of(record))
            except Exception as error:
                self._log.error("order_by failed; using the message's key", error, uuid=record.uuid)
                add(delivery, (record.key,) if record.key else ())
        self.received += count
        self.window.admit(count, size)
        self.hooks.runnable()

    async def _call_back(
        self, message: Message, delivery: Delivery | None, error: Exception | None
    ) -> None:
        callbacks, message._callbacks = message._callbacks, None
        with bound_contextvars(uuid=message.uuid):
            for callback in callbacks or ():
                try:
                    with STRAYS_AS_ERRORS:
                        if inspect.isawaitable(result := callback(bool(message._acked))):
                            await result
                except Exception as failure:
                    self._log.error("an on_settled callback failed", failure, uuid=message.uuid)
        if delivery is not None:
            self._conclude(delivery, message, error)

    def _conclude(self, delivery: Delivery, message: Message, error: Exception | None) -> None:
        acked = delivery.held and message._acked is True
        if acked:
            self.acked += 1
            self._queue_commit(delivery)
        elif delivery.held:
            self._redeliver(delivery, message, error)
        if delivery.keys and not delivery.held:
            self.lanes.release(delivery)
            self.hooks.runnable()
        if self.hooks.settled is not None:
            self.hooks.settled(message, acked)

    def _redeliver(self, delivery: Delivery, message: Message, error: Exception | None) -> None:
        self.nacked += 1
        delivery.started = False
        delay = self._delay_after(delivery, message, error)
        if delivery.held:  # A backend that watches failures may just have withdrawn it.
            delivery.backing_off = True
            self._timers.start_soon(self._back_off, delivery, delay)

    def _delay_after(self, delivery: Delivery, message: Message, error: Exception | None) -> float:
        if isinstance(error, RetryLater):
            return error.seconds if message._delay is None else message._delay
        # What goes wrong past the middleware gets one prompt retry, for a PoisonQueue to see it.
        raised_in_call = isinstance(error, Reject) and not isinstance(error, Undeliverable)
        hopeless = raised_in_call or (is_hopeless(error) and is_hopeless(delivery.last_error))
        delivery.failures += 1
        delivery.last_error = error
        if delivery.failures % _ERRORS_KEPT == 0:
            # Each error's traceback holds its message, which holds the error before. Cut the chain.
            message.last_error = None
        backoff = self._source.redelivery
        if (delay := message._delay) is None:
            delay = backoff.maximum if hopeless else backoff.delay(delivery.failures)
        if error is not None:
            self._log.warning(
                "message failed",
                None if is_hopeless(error) else error,
                uuid=message.uuid,
                attempt=delivery.failures,
                error=describe(error),
                retry_in=round(delay, 3),
                hint=_HOW_TO_END_IT,
            )
        if self._watcher is not None:
            self._watcher.failed(
                delivery.record, error, attempt=delivery.failures, hopeless=hopeless
            )
        return delay

    async def _back_off(self, delivery: Delivery, delay: float) -> None:
        await anyio.sleep(max(delay, _SHORTEST_DELAY))
        self._end_back_off(delivery)

    def _end_back_off(self, delivery: Delivery) -> None:
        if delivery.backing_off:
            delivery.backing_off = False
            self.lanes.resume(delivery)
            self._loop.call(self.hooks.runnable)

    def _queue_commit(self, delivery: Delivery) -> None:
        delivery.held = False
        self.window.held -= 1
        self.window.uncommitted += 1
        if not self._to_commit:  # One ring for a run of acks is enough.
            self._commit_due.ring()
            self.changed.ring()
        self._to_commit.append(delivery)

    async def _commit_acked(self) -> None:
        while self._open or self._to_commit:
            if not self._to_commit:
                await self._commit_due.wait()
                continue
            batch, self._to_commit = self._to_commit, []
            while records := [d.record for d in batch if not d.record._withdrawn]:
                if await self.link.commit(records):
                    break
            for delivery in batch:
                self.window.bytes -= delivery.size
                # Breaks the cycles, so that payloads do not wait for the garbage collector.
                delivery.record._delivery = delivery.last_error = None
            self.window.uncommitted -= len(batch)
            self.changed.ring()

    async def _watch_for_stall(self) -> None:
        window, acked = self.window, self.acked
        with anyio.move_on_after(_STALL_AFTER):
            await self.changed.until(lambda: self.acked != acked or not window.full)
            return
        if not self.lanes.runnable and window.running < window.concurrency and not self.paused:
            self._log.warning(
                "stalled: the window is full and no message in it can start",
                key=self.lanes.longest_blocked_key(),
                held=window.held,
                hint="a message keeps failing or its call hangs: see PoisonQueue and Timeout",
            )
            self._set_stalled(True)

    def _set_stalled(self, stalled: bool) -> None:
        if self.stalled != stalled:
            self.stalled = stalled
            self.hooks.health()
