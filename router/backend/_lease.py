"""What a member holds, and until when it may trust that it does."""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

import anyio

from headrace._errors import BrokerError
from headrace._message import Message
from headrace._tasks import background
from headrace.backend._outages import keep_lease

K = TypeVar("K", bound=Hashable)

_TRUSTED_SHARE = 0.9  # of a lease; the rest allows for clocks that tick at different rates
_LAST_CHANCE = 0.05  # of a lease; after a freeze, a renewal may still find that nothing was lost


class Lease(Generic[K]):
    """A member's fetched messages, which pass to others if it is silent for `seconds`.

    It cancels the calls that could otherwise run beside another member's, before the lease ends.

    Args:
        gave_up: Gets the messages that were withdrawn while the broker may still list them for
            this member, by their keys in `held`. Release them there, before fetching any more.
        is_exclusive: Whether a held message's call must not overlap another member's, as when it
            has an ordering key. Any other goes on through an outage.

    Attributes:
        held: What is fetched and not yet committed. The backend adds to it, and removes its acks.
    """

    def __init__(
        self,
        seconds: float,
        gave_up: Callable[[dict[K, Message]], object],
        is_exclusive: Callable[[K], bool] = lambda _: True,
    ) -> None:
        self.seconds = seconds
        self.held: dict[K, Message] = {}
        self._gave_up = gave_up
        self._is_exclusive = is_exclusive
        self._trusted_until = 0.0

    @property
    def remaining(self) -> float:
        """For how many more seconds it may be trusted. Negative once it may not."""
        return self._trusted_until - monotonic()

    def renewed(self, asked_at: float) -> None:
        """Note that a request sent at this `time.monotonic()` renewed all that is held."""
        self._trusted_until = max(self._trusted_until, asked_at + self.seconds * _TRUSTED_SHARE)

    def withdraw(self, keys: Iterable[K], *, cancel: bool = False) -> dict[K, Message]:
        """Stop holding these, and return those that were held. `cancel` ends their calls too."""
        gone = {key: self.held.pop(key) for key in list(keys) if key in self.held}
        for message in gone.values():
            message.withdraw(cancel=cancel)
        return gone

    def give_up(self, keys: Iterable[K]) -> None:
        """Withdraw these, cancel their calls, and tell `gave_up`."""
        if gone := self.withdraw(keys, cancel=True):
            self._gave_up(gone)

    def withdraw_expired(self) -> None:
        """Past the lease, give up what has not started. This is the method of `HoldsLeases`."""
        if self.remaining < 0:
            held = list(self.held.items())
            self.give_up([key for key, message in held if message.withdraw(unless_started=True)])

    def kept(self, renew: Callable[[], Awaitable[object]]) -> AbstractAsyncContextManager[object]:
        """Call `renew` during the block, so often that one call may fail.

        It renews all that is held, withdraws what it finds lost, and raises `BrokerError` if it
        cannot tell.
        """
        return keep_lease(partial(self._renew, renew), self.seconds)

    async def _renew(self, renew: Callable[[], Awaitable[object]]) -> None:
        asked_at = monotonic()
        try:
            async with background(self._give_up_in_time):
                await renew()
        except BrokerError:
            if self.remaining < self.seconds / 3:  # The next renewal would be too late.
                self.give_up(filter(self._is_exclusive, self.held))
            raise
        self.renewed(asked_at)

    async def _give_up_in_time(self) -> None:
        await anyio.sleep(self.seconds * _LAST_CHANCE)
        while self.remaining > 0:
            await anyio.sleep(self.remaining)
        self.give_up(filter(self._is_exclusive, self.held))
