"""Working with a broker that may be down: retrying, renewing, and letting go in time."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TypeVar

import anyio

from headrace._backoff import Backoff
from headrace._errors import BrokerError
from headrace._tasks import background

T = TypeVar("T")

RECONNECT = Backoff(initial=0.05, maximum=2.0)
_RELEASE_TIMEOUT = 1.5


async def retry(
    step: Callable[[], Awaitable[T]],
    on_error: Callable[[BrokerError, int], object],
    backoff: Backoff = RECONNECT,
) -> T:
    """Repeat `step` for as long as it raises a `BrokerError` that is not permanent.

    Before each wait, `on_error` gets the error and the failures so far. It may raise, to give up.
    """
    failures = 0
    while True:
        try:
            return await step()
        except BrokerError as error:
            if error.permanent:
                raise
            on_error(error, failures := failures + 1)
        await anyio.sleep(backoff.delay(failures))


def keep_lease(
    renew: Callable[[], Awaitable[object]], seconds: float
) -> AbstractAsyncContextManager[object]:
    """Renew a lease of `seconds` during the block, so often that one renewal may fail."""

    async def keep_renewing() -> None:
        asked_at = anyio.current_time()
        while True:
            # A lease runs from the request, so a slow answer must not put off the next one.
            await anyio.sleep_until(asked_at + seconds / 3)
            asked_at = anyio.current_time()
            with suppress(BrokerError):
                await renew()

    return background(keep_renewing)


async def release(step: Callable[[], Awaitable[object]]) -> BrokerError | None:
    """Take a last step, even if cancelled, within 1.5 s. Returns why it failed, if it did."""
    with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True):
        try:
            await step()
        except BrokerError as error:
            return error
        return None
    return BrokerError(f"there was no answer in {_RELEASE_TIMEOUT:g} s")
