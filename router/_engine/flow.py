"""A subscription's messages, from fetch to commit.

    fetch -> window -> lanes -> take() ... settle() -> commit
                         ^--- back-off <---'

`fill` fetches while the window has room, and puts each message in the lanes of its keys. Whoever
makes the calls, a handler's workers or a `consume` loop, gets a fresh copy of the oldest message
that may start from `take`, and ends that attempt with `settle`. An ack frees the keys and queues
the commit. Anything else keeps the keys blocked, and the message comes back after a back-off. At
any moment the backend may withdraw a message, which is then neither started nor committed.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
from structlog.contextvars import bound_contextvars

from headrace._context import Context
from headrace._engine.broker import Broker
from headrace._engine.lanes import Lanes, Ticket
from headrace._engine.tasks import Tasks
from headrace._engine.window import Window
from headrace._errors import Reject, RetryLater, Undeliverable, describe
from headrace._loops import EventLoop, Notifier
from headrace._message import REQUEUED_FOR, Message, size_of
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import HoldsLeases, SharesWindow, Subscription, WatchesFailures
from headrace.backend._batching import Batcher
from headrace.backend._contract import is_hopeless

_SHORTEST_DELAY = 0.002  # so that no failure becomes a hot loop
_LEASE_CHECK_INTERVAL = 0.01
# A commit costs as much as ten quick calls, so under a backlog small ones are spaced out.
_SMALL_COMMIT, _COMMIT_INTERVAL = 64, 0.001
_STALL_AFTER = 0.5
_ERRORS_KEPT = 8
_HOW_TO_END_IT = "it comes back until it succeeds, unless a PoisonQueue takes it"

_WITHDRAWN = Message()  # Takes a withdrawn message's place in the lanes, so that it can be freed.
_WITHDRAWN.withdraw()


class Held(Ticket):
    """A `Delivery`: it keeps the backend's message untouched, for `commit` to give back.

    Attributes:
        current: The attempt that has not been settled yet, if any.
        started: Whether an attempt is under way or has been acked.
        unacked: Whether it is neither acked nor withdrawn.
    """

    __slots__ = (
        *("flow", "fetched", "size", "current", "started", "unacked"),
        *("failures", "last_error", "retries", "poisoned"),
    )

    def __init__(self, flow: "Flow", fetched: Message) -> None:
        self.flow = flow
        self.fetched = fetched
        self.size = size_of(fetched)
        self.current: Message | None = None
        self.started = self.poisoned = False
        self.unacked = True
        self.failures = self.retries = 0
        self.last_error: Exception | None = None
        fetched._delivery = self

    def decided(self, message: Message) -> None:
        self.flow.decided(message)

    def withdraw(self, unless_started: bool) -> bool:
        if not (unless_started and self.started):
            self.flow.withdraw(self)
        return self.fetched._withdrawn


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
        self.window = Window(context.concurrency, context.prefetch)
        self.broker = Broker(subscription, context.log, on_health)
        self.paused = self.stalled = False
        self.received = self.acked = self.nacked = 0
        self.backing_off: dict[Held, anyio.CancelScope] = {}
        self._context = context
        self._on_runnable = on_runnable
        self._on_health = on_health
        self._settles_nacks = settles_nacks
        self._leases = subscription if isinstance(subscription, HoldsLeases) else None
        self._watcher = subscription if isinstance(subscription, WatchesFailures) else None
        self._next_lease_check = 0.0
        self._lanes: Lanes[Held] = Lanes()
        self._loop = EventLoop()
        self._changed = Notifier()
        self._timers, self._tasks = Tasks(), Tasks()
        self._commits: Batcher[None, Held] = Batcher(self._commit, self._tasks.start)
        self._open = True
        if isinstance(subscription, SharesWindow):
            subscription.share_window(self.window.free)

    @property
    def runnable(self) -> int:
        """How many messages may start now."""
        return self._lanes.runnable if self.window.outputs_fit and not self.paused else 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Settle and commit during the block. Leaving it waits until all acks are committed."""
        async with self._timers.running():
            try:
                async with self._tasks.running():
                    yield
            finally:
                self._open = False
                self._timers.cancel()

    async def fill(self) -> None:
        """Keep the window filled. Returns if the source ends and all it gave is done with."""
        while True:
            if limit := 0 if self.paused else self.window.room(self._lanes.runnable):
                self._set_stalled(False)
                if (fetched := await self.broker.fetch(limit)) is None:
                    break
                # With room left, the next fetch goes out at once, and the calls overlap it.
                if not self._admit(fetched):
                    await anyio.lowlevel.checkpoint()
                del fetched  # or it would outlive its commit while the next fetch waits
            elif self.window.full and not self.paused and not self.stalled:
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
            if not held.unacked:
                lanes.release(held)
                self._changed.notify()
                continue
            held.started = True
            held.current = message = held.fetched._for_attempt()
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

    def withdraw(self, held: Held) -> None:
        """Give up a message. Its keys stay blocked until a call that is running has ended."""
        held.fetched._withdrawn = True
        if not held.unacked:
            return
        held.unacked = False
        held.fetched._delivery = held.last_error = None
        if not held.started:
            held.fetched = _WITHDRAWN
        self.window.withdraw(held.size)
        self._end_back_off(held)
        self._changed.notify()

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
            if message.metadata and message.metadata.pop(REQUEUED_FOR, group) != group:
                self._queue_commit(held)
                continue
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
            if self.stalled:
                self._set_stalled(False)
        elif held.unacked:
            self._redeliver(held, message, error)
        if held.keys and not held.unacked:
            self._lanes.release(held)
            self._on_runnable()
        if self._context.observers:
            self._context.tell_observers("settled", message, acked)

    def _redeliver(self, held: Held, message: Message, error: Exception | None) -> None:
        self.nacked += 1
        held.started = False
        delay = self._delay_after(held, message, error)
        if held.unacked:  # A backend that watches failures may just have withdrawn it.
            self.backing_off[held] = self._timers.start(self._back_off, held, delay)

    def _delay_after(self, held: Held, message: Message, error: Exception | None) -> float:
        if isinstance(error, RetryLater):
            return error.seconds if message._delay is None else message._delay
        # What goes wrong past the middleware gets one prompt retry, for a PoisonQueue to see it.
        raised_in_call = isinstance(error, Reject) and not isinstance(error, Undeliverable)
        hopeless = raised_in_call or (is_hopeless(error) and is_hopeless(held.last_error))
        held.failures += 1
        held.last_error = error
        if held.failures % _ERRORS_KEPT == 0:
            # Each error's traceback holds its message, which holds the error before. Cut the chain.
            message.last_error = None
        backoff = self._context.redelivery
        if (delay := message._delay) is None:
            delay = backoff.maximum if hopeless else backoff.delay(held.failures)
        if error is not None:
            self._context.log.warning(
                "message failed",
                None if is_hopeless(error) else error,
                uuid=message.uuid,
                attempt=held.failures,
                error=describe(error),
                retry_in=round(delay, 3),
                hint=_HOW_TO_END_IT,
            )
        if self._watcher is not None:
            self._watcher.failed(held.fetched, error, attempt=held.failures, hopeless=hopeless)
        return delay

    async def _back_off(self, held: Held, delay: float) -> None:
        await anyio.sleep(max(delay, _SHORTEST_DELAY))
        self._end_back_off(held)

    def _end_back_off(self, held: Held) -> None:
        if (timer := self.backing_off.pop(held, None)) is not None:
            if not held.unacked:
                self._loop.call(timer.cancel)
            self._lanes.resume(held)
            self._loop.call(self._on_runnable)

    def _queue_commit(self, held: Held) -> None:
        held.unacked = False
        self.window.ack()
        self._commits.add(None, held)

    async def _commit(self, _key: None, batch: list[Held]) -> None:
        self._changed.notify()  # The acks have made room.
        await self.broker.commit([held.fetched for held in batch])
        size = 0
        for held in batch:
            size += held.size
            # Breaks the cycles, so that payloads do not wait for the garbage collector.
            held.fetched._delivery = held.last_error = None
        self.window.commit(len(batch), size)
        self._changed.notify()
        if self.runnable and len(batch) < _SMALL_COMMIT:
            await anyio.sleep(_COMMIT_INTERVAL)

    async def _watch_for_stall(self) -> None:
        window, acked = self.window, self.acked
        with anyio.move_on_after(_STALL_AFTER):
            await self._changed.until(lambda: self.acked != acked or not window.full)
            return
        # With every worker in a call it is busy, however long those take.
        if not self.runnable and window.running < window.concurrency and not self.paused:
            self._context.log.warning(
                "stalled: the window is full and no message in it can start",
                key=self._lanes.longest_blocked_key(),
                held=window.held,
                unpublished=window.unpublished,
                hint="a message keeps failing or its call hangs: see PoisonQueue and Timeout",
            )
            self._set_stalled(True)

    def _set_stalled(self, stalled: bool) -> None:
        if self.stalled != stalled:
            self.stalled = stalled
            self._changed.notify()
            self._on_health()
