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
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import cast

import anyio

from headrace._call import set_uuid
from headrace._context import Context, by_key
from headrace._engine.broker import Broker
from headrace._engine.early_starts import EarlyStarts
from headrace._engine.held import Gathering, Held
from headrace._engine.lanes import Lanes
from headrace._engine.redelivery import Redelivery
from headrace._engine.tasks import Tasks
from headrace._engine.window import Window
from headrace._loops import EventLoop, Notifier
from headrace._message import REQUEUED_FOR, Message
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import HoldsLeases, SharesKeys, SharesWindow, Subscription
from headrace.backend._batching import Batcher

_LEASE_CHECK_INTERVAL = 0.01
_SMALL_BATCH = 64
# A commit costs as much as ten quick calls, so under a backlog small ones are spaced out.
_COMMIT_INTERVAL = 0.001
_STALL_AFTER = 0.5
_RATION_CHECK_INTERVAL = 0.1
_CALLBACK_FAILED = "an on_settled callback failed"

_Callbacks = Iterator[Callable[[bool], Awaitable[object] | None]]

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
        on_runnable: Callable[[], object],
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
        self.early_starts = EarlyStarts(self._lanes, on_runnable, self.settle)
        self._context = context
        self._variables = copy_context()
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
        if self.paused:
            return 0
        # What is urgent only sends outputs that are counted already, and so makes room.
        return self._lanes.runnable if self.window.outputs_fit else len(self._lanes.urgent)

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
                if self.redelivery.is_poisoning and not (limit := await self._ration(limit)):
                    continue
                # During an outage, a free slot does not clear the stalled state.
                is_crowded = self.window.held >= self.window.capacity // 2
                is_held_up = is_crowded or self.redelivery.is_poisoning
                if not (self.redelivery.in_outage and is_held_up):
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
        window = self.window
        if self._changed.has_waiters and (window.room(self._lanes.runnable) or window.full):
            self._changed.notify()
        self._on_runnable()

    def take(self, now: float) -> Message | None:
        """Begin an attempt at the oldest message that may start. `now` is `time.monotonic()`."""
        if now >= self._next_lease_check and self._leases is not None:
            self._next_lease_check = now + _LEASE_CHECK_INTERVAL
            self._leases.withdraw_expired()
        lanes = self._lanes
        while lanes.runnable and not self.paused and (self.window.outputs_fit or lanes.urgent):
            held = lanes.pop()
            if held.blockers and not self.early_starts.begin(held):
                self._changed.notify()
                continue
            if held.is_for_others and held.unacked:
                self._queue_commit(held)
            if not held.unacked:
                lanes.release(held)
                self._changed.notify()
                continue
            held.started = True
            held.current = message = held.fetched._for_attempt()
            held.stays = held.returned = held.poisoned = False
            held.includes = 0
            if held.failures:
                held.stays = held.unsent is not None
                message.attempt = held.failures + 1
                message.last_error = held.last_error
            return message
        return None

    def decided(self, message: Message) -> None:
        """Act on a call of `ack` or `nack`, from any thread."""
        if message._acked or self._settles_nacks:
            self._loop.call(self._settle_in_turn, message)

    def joined(self, held: Held, batch: Gathering) -> None:
        """The message waits in a batch, which the next of its key may then join."""
        self.early_starts.joined(held, batch)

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
            callbacks, message._callbacks = iter(message._callbacks), None
            variables = self._variables.copy()
            variables.run(set_uuid, message._uuid)
            if (pending := variables.run(self._call_back, message, callbacks)) is not None:
                to_conclude = held if first else None
                self._tasks.start(self._await_all, pending, callbacks, message, to_conclude, error)
                return
        if first:
            self._conclude(held, message, error)

    def withdraw(self, held: Held, unless_started: bool, cancel: bool) -> None:
        """Give up a message. Its keys stay blocked until a call that is running has ended."""
        if unless_started and (held.started or held in self.redelivery.leaving):
            return
        held.fetched._withdrawn = True
        if not held.unacked:
            return
        held.unacked = False
        held.fetched._delivery = held.last_error = None
        if not held.started:
            held.fetched = _WITHDRAWN
        self.window.withdraw(held.size)
        self._drop_unsent(held)
        self.redelivery.end(held)
        if cancel and held.call is not None and held.current and not held.current._acked:
            self._loop.call(held.call.cancel)
        self._changed.notify()

    def _key_share(self) -> int:
        # Past its share a key's messages are overtaken, which would cost their other keys' order.
        if self._context.order_by is not by_key:
            return self.window.widest
        # Batches work off one key as fast as many.
        return self.window.capacity if self._context.in_batches else self.window.key_share()

    def _admit(self, fetched: Sequence[Message]) -> int:
        keys_of, group, add = self._context.keys_of, self._context.group, self._lanes.add
        count, size, in_batches = 0, 0, self._context.in_batches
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
            if in_batches and held.blockers:
                self.early_starts.admitted(held)
        self.received += count
        self.window.admit(count, size)
        self._on_runnable()
        return count

    def _settle_in_turn(self, message: Message) -> None:
        if cast(Held, message._delivery).early is None:  # Otherwise its call's end settles it.
            self.settle(message)

    def _call_back(self, message: Message, callbacks: _Callbacks) -> Awaitable[object] | None:
        """Call `on_settled` callbacks, up to one that returns something to await."""
        for callback in callbacks:
            try:
                with CatchUnexpectedCancel():
                    result = callback(bool(message._acked))
                if result is not None and inspect.isawaitable(result):
                    return result
            except Exception as error:
                self._context.log.error(_CALLBACK_FAILED, error, uuid=message.uuid)
        return None

    async def _await_all(
        self,
        pending: Awaitable[object] | None,
        callbacks: _Callbacks,
        message: Message,
        held: Held | None,
        error: Exception | None,
    ) -> None:
        set_uuid(message._uuid)
        while pending is not None:
            try:
                with CatchUnexpectedCancel():
                    await pending
            except Exception as failure:
                self._context.log.error(_CALLBACK_FAILED, failure, uuid=message.uuid)
            pending = self._call_back(message, callbacks)
        if held is not None:
            self._conclude(held, message, error)

    def _drop_unsent(self, held: Held) -> None:
        if held.unsent is not None:
            self.window.count_outputs(0, -held.unsent.size)
            held.unsent = None

    def _conclude(self, held: Held, message: Message, error: Exception | None) -> None:
        followers = held.followers
        if held.early is not None:  # It was void.
            held.early, held.started, acked = None, False, False
            self._lanes.put_back(held)
            self._on_runnable()
        elif acked := held.unacked and message._acked is True:
            self.acked += 1
            self._queue_commit(held)
            if held.includes and not held.poisoned:
                for each in held.included():
                    self.acked += 1
                    each.started = True
                    self._queue_commit(each)
            if held.poisoned:
                self.redelivery.poisoned(held)
            elif self.redelivery.failing:
                self.redelivery.succeeded()
                self._changed.notify()
            if self.stalled and not self.redelivery.is_poisoning:
                self._set_stalled(False)
        elif held.unacked:
            self.nacked += 1
            held.started = False
            self.redelivery.schedule(held, message, error)
        if held.keys and held.started and not held.unacked:
            self._lanes.release(held)
            if followers:
                self._on_runnable()
        if self._context.observers:
            self._context.tell_observers("settled", message, acked)
        if followers and self._context.in_batches:
            self.early_starts.ahead_ended(held, followers, acked)
        held.batch = None

    def _queue_commit(self, held: Held) -> None:
        held.unacked = False
        self.window.ack()
        if held.unsent is not None:
            self._drop_unsent(held)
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
            held.fetched._delivery = held.last_error = held.batch = None
            if held.steps is not None and not (held.poisoned or held.fetched._withdrawn):
                self._tasks.start(held.steps._committed)
        self.window.commit(len(batch), size)
        self._changed.notify()
        if self.runnable and len(batch) < _SMALL_BATCH:
            await anyio.sleep(_COMMIT_INTERVAL)

    async def _ration(self, limit: int) -> int:
        """How many to fetch while messages are poisoned and none succeeds. It waits if none."""
        redelivery = self.redelivery
        if not redelivery.in_outage:
            untried = self._lanes.runnable + self.window.running
            if (left := self.window.capacity - len(redelivery.failing) - untried) > 0:
                return min(limit, left)
        elif redelivery.take_probe():
            return 1
        elif not self.stalled:
            self._context.log.warning("stalled: every message fails, so one is taken each second")
            self._set_stalled(True)
        with anyio.move_on_after(_RATION_CHECK_INTERVAL):
            await self._changed.until(lambda: not redelivery.is_poisoning)
        return 0

    async def _watch_for_stall(self) -> None:
        window, acked = self.window, self.acked
        with anyio.move_on_after(_STALL_AFTER):
            await self._changed.until(lambda: self.acked != acked or not window.full)
            return
        if not self._has_idle_worker() or self.redelivery.make_room():
            return
        if not self._get_past_waiting_keys() and not self.stalled:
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
        if every_source and not self._get_past_waiting_keys():
            self._set_stalled(True)

    def _get_past_waiting_keys(self) -> bool:
        """Messages whose other keys no backend could keep in order stay, in a wider window."""
        if self.redelivery.hand_back_followers():
            return True
        has_other_keys = self._context.order_by not in (by_key, None)
        return has_other_keys and not self.redelivery.in_outage and self.window.widen()

    def _has_idle_worker(self) -> bool:
        """With every worker in a call it is busy, however long those take."""
        window = self.window
        return not self.runnable and window.running < window.concurrency and not self.paused

    def _set_stalled(self, stalled: bool) -> None:
        if self.stalled != stalled:
            self.stalled = stalled
            self._changed.notify()
            self._on_health()
