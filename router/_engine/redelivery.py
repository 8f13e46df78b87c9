"""The wait between a message's attempts: how long it is, and where it is spent.

A short wait is spent in memory, with the message's keys blocked. If the backend can take keys back,
a long one is spent there, and so is any wait that crowds the window while a worker is idle.

Handing back makes room for new messages, so in an outage it would run through the whole backlog.
Once a window's worth of different messages have failed with no success between, messages therefore
stay, and one a second makes room for another, until one succeeds. A message that is
poisoned makes room too, and counts as no success.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

import anyio
import anyio.lowlevel

from headrace._context import Context, by_key
from headrace._engine.held import Held
from headrace._engine.lanes import Lanes
from headrace._engine.tasks import Tasks
from headrace._engine.window import Window
from headrace._errors import EarlierError, Limited, Reject, RetryLater, Undeliverable, describe
from headrace._loops import EventLoop
from headrace._message import Message
from headrace.backend import HandBack, Subscription
from headrace.backend._contract import is_hopeless

_SHORTEST_WAIT = 0.002  # so that no failure becomes a hot loop
_LONG_WAIT = 1.0
_PLANNED_WAIT = 300.0  # A `RetryLater` that is this long is no sign of an outage.
_PROBE_INTERVAL = 1.0
_ERRORS_KEPT = 8
_LONGEST_ERROR = 500  # characters that are stored
_HOW_TO_END_IT = "it comes back until it succeeds, unless a PoisonQueue takes it"


@dataclass(slots=True)
class _Wait:
    until: float
    put_off: bool  # by `RetryLater`
    timer: anyio.CancelScope | None = None  # None while it is being handed back


class Redelivery:
    """Holds the messages that wait for another attempt.

    Args:
        on_runnable: Called when a message's wait is over, or it has been withdrawn.
        on_leaving: Called when `take_leaving` has something. None if nothing can be handed back.

    Attributes:
        failing: The uuids that have failed since the last success.
        is_poisoning: Whether one of those has been poisoned for it.
        leaving: The messages from when they are to be handed back until the backend has acted.
        refused: Whether the backend had no room for the last keys, so that none can make room.
    """

    def __init__(
        self,
        context: Context,
        subscription: Subscription,
        window: Window,
        lanes: Lanes[Held],
        on_runnable: Callable[[], object],
        on_leaving: Callable[[], None] | None,
    ) -> None:
        self.failing: set[str] = set()
        self.leaving: set[Held] = set()
        self.refused = self.is_poisoning = False
        self._context = context
        self._window = window
        self._lanes = lanes
        self._on_runnable = on_runnable
        self._blocked: set[Held] = set()
        self._on_leaving = on_leaving
        self._waits: dict[Held, _Wait] = {}
        self._leaving: dict[Held, HandBack] = {}
        self._next_probe = 0.0
        self._loop = EventLoop()
        self._timers = Tasks()

    def __len__(self) -> int:
        return len(self._waits)

    @property
    def in_outage(self) -> bool:
        """Whether so much has failed that the fault is unlikely to lie in the messages."""
        return len(self.failing) >= self._window.capacity

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Time waits during the block."""
        async with self._timers.running():
            yield
            self._timers.cancel()

    def schedule(self, held: Held, message: Message, error: Exception | None) -> None:
        """Begin the wait after an attempt that ended without an ack."""
        delay = self._delay_after(held, message, error)
        if not held.unacked:
            return
        put_off = isinstance(error, RetryLater) and not error.counts
        self._waits[held] = wait = _Wait(monotonic() + delay, put_off)
        is_expected = isinstance(error, Limited) or (put_off and delay >= _PLANNED_WAIT)
        if not (planned := is_expected and not held.stays):
            self._count_failure(held)
        if self._on_leaving is not None:
            may_leave = planned or not (held.stays or self.in_outage)
            # With other keys than its own, a later message could overtake it on one of those.
            has_own_order = self._context.order_by in (by_key, None)
            if delay >= _LONG_WAIT and may_leave and has_own_order and self._hand_back(held, wait):
                return
        wait.timer = self._timers.start(self._wait, held, delay)

    def poisoned(self, held: Held) -> None:
        """Count a message that was poisoned, unless that was its own fault."""
        if not is_hopeless(held.last_error):
            self._count_failure(held)
            self.is_poisoning = True

    def succeeded(self) -> None:
        """A message has been handled, so there is no outage."""
        self.failing.clear()
        self.is_poisoning = False

    def take_probe(self) -> bool:
        """During an outage, whether it is time to try one more message."""
        if is_due := monotonic() >= self._next_probe:
            self._next_probe = monotonic() + _PROBE_INTERVAL
        return is_due

    def end(self, held: Held) -> None:
        """End the message's wait, if it is in one."""
        if (wait := self._waits.pop(held, None)) is not None:
            if wait.timer is not None and not held.unacked:
                self._loop.call(wait.timer.cancel)
            self._lanes.resume(held, urgent=held.unsent is not None)
            self._loop.call(self._on_runnable)

    def make_room(self) -> bool:
        """Hand back what only waits, since the window is crowded. Returns whether that cures it."""
        if self._on_leaving is None:
            return False
        waits = [(held, wait) for held, wait in self._waits.items() if wait.timer is not None]
        if not self.in_outage:
            staying = [held for held, wait in waits if not self._hand_back(held, wait)]
            return len(staying) < len(self) and not self.refused
        is_due = monotonic() >= self._next_probe
        if is_due and any(self._hand_back(*each) for each in waits) and not self.is_poisoning:
            self.take_probe()
        return False

    def hand_back_followers(self) -> bool:
        """Hand back what waits behind calls that do not end. Returns whether there was any."""
        if self._on_leaving is None or self.in_outage:
            return False
        for head in self._lanes.heads():
            if head.started and head.unacked and (found := self._followers_of(head)):
                follower, item = found
                if follower not in self._blocked:  # or it could start while it is leaving
                    self._blocked.add(follower)
                    self._lanes.block(follower)
                    self._leave(follower, item)
        return bool(self._blocked) and not self.refused

    def hand_back_long_waits(self) -> None:
        """At a close, so that the waits which an outage kept here keep their due times."""
        if self._on_leaving is not None:
            for held, wait in list(self._waits.items()):
                if wait.timer is not None and wait.until - monotonic() >= _LONG_WAIT:
                    self._hand_back(held, wait)

    def take_leaving(self) -> dict[Held, HandBack]:
        """What is to be handed back. Follow it with `left`."""
        leaving, self._leaving = self._leaving, {}
        return leaving

    def left(self, held: Held) -> None:
        """The backend has acted. If it has not withdrawn this message, the wait goes on here."""
        self.leaving.discard(held)
        if held in self._blocked:
            self._blocked.remove(held)
            self._lanes.unblock(held)
            self._on_runnable()
        elif (wait := self._waits.get(held)) is not None:
            held.stays = True
            wait.timer = self._timers.start(self._wait, held, wait.until - monotonic())

    def _hand_back(self, held: Held, wait: _Wait) -> bool:
        """Queue the message and the rest of its key, or if it must stay, the rest alone."""
        if (key := self._context.shared_key_of(held.fetched)) is None and held.keys:
            return False  # The backend knows nothing of its keys, and so could not keep its place.
        if not held.stays:
            if _has_other_keys(held, key):
                return False
            error = _stand_in(held.last_error)
            item = HandBack(held.fetched, key, wait.until, held.failures + 1, error, held.same_key)
        elif not wait.put_off and (found := self._followers_of(held)):
            item = found[1]
        else:
            return False
        if wait.timer is not None:
            wait.timer.cancel()
            wait.timer = None
        self._leave(held, item)
        return True

    def _leave(self, held: Held, item: HandBack) -> None:
        assert self._on_leaving is not None
        self._leaving[held] = item
        self.leaving.add(held)
        self._on_leaving()

    def _count_failure(self, held: Held) -> None:
        if not self.in_outage:
            self.failing.add(held.fetched.uuid)
            self._next_probe = monotonic() + _PROBE_INTERVAL

    def _followers_of(self, held: Held) -> tuple[Held, HandBack] | None:
        """The next message of its key, and how to hand that back with the rest."""
        key_of = self._context.shared_key_of
        if (key := key_of(held.fetched)) is not None:
            for each in held.followers or ():
                if each.unacked and key_of(each.fetched) == key:
                    if each.is_offered or _has_other_keys(each, key):
                        return None
                    attempt = each.failures + 1
                    return each, HandBack(each.fetched, key, 0.0, attempt, None, each.same_key)
        return None

    async def _wait(self, held: Held, delay: float) -> None:
        await anyio.sleep(max(delay, _SHORTEST_WAIT))
        await anyio.lowlevel.checkpoint_if_cancelled()  # It may be leaving since the timer fired.
        self.end(held)

    def _delay_after(self, held: Held, message: Message, error: Exception | None) -> float:
        if isinstance(error, RetryLater):
            if message._retry_in is None:
                message._retry_in = error.seconds
            if not error.counts:
                return message._retry_in
        # What goes wrong past the middleware gets one prompt retry, for a PoisonQueue to see it.
        raised_in_call = isinstance(error, Reject) and not isinstance(error, Undeliverable)
        hopeless = raised_in_call or (is_hopeless(error) and is_hopeless(held.last_error))
        held.failures += 1
        held.last_error, held.hopeless = error, hopeless
        if held.failures % _ERRORS_KEPT == 0:
            # Each error's traceback holds its message, which holds the error before. Cut the chain.
            message.last_error = None
        backoff = self._context.redelivery
        if (delay := message._retry_in) is None:
            delay = backoff.maximum if hopeless else backoff.delay(held.failures)
        if error is not None:
            self._context.log.warning(
                "message failed",
                None if is_hopeless(error) else error,
                uuid=message.uuid,
                attempt=held.failures,
                error=describe(error),
                retry_in=round(delay, 3),
                hint=held.outlook or _HOW_TO_END_IT,
            )
        return delay


def _has_other_keys(held: Held, key: str | None) -> bool:
    """Whether it, or a message behind it, has a place that the backend could not keep."""
    return any(len(each.keys) > 1 for each in (held, *held.lane(key)))


def _stand_in(error: Exception | None) -> EarlierError | None:
    if error is None or isinstance(error, EarlierError):
        return error
    return EarlierError(describe(error)[:_LONGEST_ERROR], hopeless=is_hopeless(error))
