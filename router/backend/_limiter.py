"""Rate limits, in one process or shared through a store.

A limit is a sliding window: what was used in the last `per` seconds never exceeds `count`. Within
that, a burst allowance or even spacing decides how fast the count may be used.

A process's callers wait in a queue for each limit, and only the first asks the store. The order is
by priority, then by arrival plus the time that the cost takes at the limit's rate. So equal calls
keep their order, and a small call passes a large one, though not for ever. The first caller's
claim in the store carries that order to other processes.
"""

import itertools
import math
import time
from bisect import insort
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

import anyio

from headrace._checks import check_count
from headrace._errors import BrokerError, Limited
from headrace._loops import Notifier, fork_safe_lock
from headrace.backend._local_limits import LocalLimits
from headrace.backend._outages import RECONNECT
from headrace.backend._reservations import Reservation, Use, Verdict
from headrace.backend._store_link import StoreLink

_MOST_SLACK = 0.01  # Timers fire late, so a call may make up this many seconds.
_LONGEST_SLEEP = 1.0  # A call elsewhere may give back what it took at any moment.
_FOR_EVER = 1e12

_lock = fork_safe_lock()

_Amend = Callable[[list[Use]], Awaitable[None]]


class Limit(NamedTuple):
    """At most `count` in any `per` seconds, counted in the record `key`.

    A cost above `count` takes all of it, for longer in proportion.

    Attributes:
        burst: How much may be used at once. With None, calls of a similar cost are evenly spaced.
    """

    key: str
    count: int  # type: ignore[assignment]
    per: float
    burst: int | None = None


def _use_of(limit: Limit, cost: int, lease: float = 0.0) -> Use:
    key, count, per, burst = limit
    use = Use(key, count, per, min(cost, count), lease + per * max(1, cost / count))
    if burst is not None and burst >= count:
        return use
    interval = per / count
    return use._replace(
        lane=cost.bit_length() if burst is None else 0,
        spacing=cost * interval,
        ahead=max(((burst or 0) - cost) * interval, min(per / 100, _MOST_SLACK)),
    )


class Grant:
    """Permission for one call."""

    def __init__(
        self, amend: _Amend, limits: Sequence[Limit], cost: int, lease: float, at: float | None
    ) -> None:
        self._amend = amend
        self._limits = limits
        self._cost = cost
        self._lease = lease
        self._at = at

    async def settle(self, cost: int) -> None:
        """Give back what the call did not use, or count what it used beyond its estimate."""
        uses, excess = [], check_count("cost", cost, minimum=0) - self._cost
        for limit in self._limits:
            use = _use_of(limit, min(self._cost, limit.count), self._lease)
            is_spaced = limit.burst is None or limit.burst < limit.count
            spacing = excess * limit.per / limit.count if is_spaced else 0.0
            # An excess counts from now, since the grant's own period may be over.
            since = self._at if excess < 0 else None
            uses.append(use._replace(limit=None, amount=excess, since=since, spacing=spacing))
        self._cost = cost
        if excess:
            await self._amend(uses)

    async def finish(self) -> None:
        """End the lease: the cost now counts for one period from this moment."""
        uses = []
        for limit in self._limits:
            held = _use_of(limit, self._cost, self._lease)._replace(limit=None, spacing=0.0)
            uses.append(held._replace(amount=-held.amount, since=self._at))
            uses.append(held._replace(lasts=held.lasts - self._lease))
        if self._cost:
            await self._amend(uses)


class _Waiter:
    __slots__ = ("order", "deadline", "woken")

    def __init__(self, order: tuple[int, float, int], deadline: float) -> None:
        self.order = order
        self.deadline = deadline
        self.woken = Notifier()


class _Queue:
    """The callers that wait for one limit, and until when the first was last told to."""

    def __init__(self) -> None:
        self.waiters: list[_Waiter] = []
        self.blocked_until = 0.0
        self.error: BrokerError | None = None

    def block(self, seconds: float, error: BrokerError | None = None) -> None:
        self.blocked_until, self.error = monotonic() + seconds, error
        for waiter in self.waiters[1:]:
            if waiter.deadline < self.blocked_until:
                waiter.woken.notify()

    def is_first(self, waiter: _Waiter, key: str) -> bool:
        """Raises if the waiter is behind a wait that outlasts its deadline."""
        if self.waiters[0] is waiter:
            return True
        self.check_deadline(waiter, key)
        return False

    def check_deadline(self, waiter: _Waiter, key: str) -> None:
        if self.blocked_until > waiter.deadline:
            if self.error is not None:
                raise BrokerError(str(self.error))
            raise Limited(max(self.blocked_until - monotonic(), 0.0), key)


def _raise(error: BrokerError) -> None:
    raise error


class Limiter:
    """Keeps calls from any thread or event loop within limits.

    Args:
        store: Where the limits are counted. Without one, they hold for this process.
        on_error: Gets each error of the store, and by default raises it. If it returns, a waiting
            call keeps its place and asks again, and a grant stays uncorrected.
    """

    def __init__(
        self, store: StoreLink | None = None, on_error: Callable[[BrokerError], object] = _raise
    ) -> None:
        self._store = store
        self._local = LocalLimits()
        self._on_error = on_error
        self._queues: dict[tuple[str, str], _Queue] = {}
        self._arrivals = itertools.count()

    async def acquire(
        self,
        space: str,
        limits: Sequence[Limit],
        cost: int = 1,
        priority: int = 0,
        *,
        max_wait: float | None = None,
        lease: float = 0.0,
        on_wait: Callable[[str], object] = lambda _: None,
    ) -> Grant:
        """Wait until all the limits allow the cost, and spend it in one step.

        The call queues for the last limit. While an earlier one refuses it, it leaves that queue.

        Args:
            max_wait: Raise `Limited` as soon as the wait is known to be longer than this.
            lease: Count the call as running for this many seconds, or until `Grant.finish`.
            on_wait: Gets the key of each limit that refuses the call.
        """
        if not cost or not limits:
            return Grant(partial(self._amend, space), limits, 0, lease, None)
        last, now = limits[-1], monotonic()
        lag = cost * last.per / last.count
        deadline = math.inf if max_wait is None else now + max_wait
        waiter = _Waiter((-priority, now + lag, next(self._arrivals)), deadline)
        # Calls of cost 1 take turns with their equals, since strict order would cost round trips.
        rank = priority + 1e9 / (1e9 + time.time() + lag)
        uses = [_use_of(limit, cost, lease) for limit in limits]
        reservation = Reservation(uses, rank, rank if cost > 1 else priority)
        while (verdict := await self._queue_for(space, reservation, waiter, on_wait)).wait:
            if monotonic() + verdict.wait > deadline:
                raise Limited(verdict.wait, verdict.key)
            await anyio.sleep(min(verdict.wait, _LONGEST_SLEEP))
        return Grant(partial(self._amend, space), limits, cost, lease, verdict.now)

    async def _queue_for(
        self,
        space: str,
        reservation: Reservation,
        waiter: _Waiter,
        on_wait: Callable[[str], object],
    ) -> Verdict:
        """A grant, or a refusal by another limit than the last."""
        key, failures = reservation.uses[-1].key, 0
        with _lock:
            queue = self._queues.setdefault((space, key), _Queue())
            insort(queue.waiters, waiter, key=lambda each: each.order)
        try:
            while True:
                await waiter.woken.until(lambda: queue.is_first(waiter, key))
                queue.blocked_until = 0.0
                if self._store:  # Within one process, the queue does what a claim would.
                    patience = min(waiter.deadline - monotonic(), _FOR_EVER)
                    reservation = reservation._replace(patience=patience)
                try:
                    verdict = await self._reserve(space, reservation)
                except BrokerError as error:
                    self._on_error(error)
                    queue.block(wait := RECONNECT.delay(failures := failures + 1), error)
                else:
                    if verdict.key is not None:
                        on_wait(verdict.key)
                    if verdict.key != key:
                        return verdict
                    queue.block(wait := verdict.wait)
                queue.check_deadline(waiter, key)
                with anyio.move_on_after(min(wait, _LONGEST_SLEEP)):
                    await waiter.woken.wait()
        finally:
            with _lock:
                was_first = queue.waiters[0] is waiter
                queue.waiters.remove(waiter)
                if not queue.waiters:
                    del self._queues[space, key]
                elif was_first:
                    queue.blocked_until = 0.0
                    queue.waiters[0].woken.notify()

    async def _reserve(self, space: str, reservation: Reservation) -> Verdict:
        if self._store:
            return await self._store.get().reserve(space, reservation)
        return self._local.reserve(space, reservation)

    async def _amend(self, space: str, uses: list[Use]) -> None:
        if not uses:
            return
        try:
            await self._reserve(space, Reservation(uses, claim=_FOR_EVER))
        except BrokerError as error:
            self._on_error(error)
        if (queue := self._queues.get((space, uses[-1].key))) is not None:
            for first in queue.waiters[:1]:  # A slice, as another thread may empty the list.
                first.woken.notify()
