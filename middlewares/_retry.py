"""Calling again at once, without handing the message back."""

from collections.abc import Sequence
from datetime import timedelta
from time import monotonic

import anyio

from headrace import ArgumentTypeError, Backoff, HandlerFunc, Message, RetryLater
from headrace.lowlevel import (
    check_count,
    check_duration,
    delivery_of,
    describe,
    handler_context,
    is_hopeless,
)
from headrace.middlewares._attempts import is_undecided
from headrace.middlewares._callbacks import ErrorChoice, ErrorHook, Hook, error_test

_DEFAULT_BACKOFF = Backoff()


class Retry:
    """Repeats a failed call in place: it keeps its worker and its message object.

    All its calls together spend one attempt. `Reject` and `RetryLater` pass through.

    Args:
        max_retries: How many calls may follow the first.
        backoff: The waits between them.
        max_elapsed: Start no retry later than this many seconds after the first call began.
        on: The errors to retry: a class, a tuple of classes, or a predicate.
        on_retry: Called with the message and the error, before each wait.
    """

    def __init__(
        self,
        max_retries: int = 3,
        *,
        backoff: Backoff = _DEFAULT_BACKOFF,
        max_elapsed: float | timedelta | None = None,
        on: ErrorChoice = Exception,
        on_retry: ErrorHook | None = None,
    ) -> None:
        if not isinstance(backoff, Backoff):
            raise ArgumentTypeError(f"backoff must be a Backoff, not {backoff!r}")
        if max_elapsed is not None:
            max_elapsed = check_duration("max_elapsed", max_elapsed)
        self._max_retries = check_count("max_retries", max_retries, minimum=0)
        self._backoff = backoff
        self._max_elapsed = max_elapsed
        self._covers = error_test(on)
        self._on_retry = Hook("on_retry", on_retry, "message", "error")

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def retry(message: Message) -> Sequence[Message]:
            began, failures, acked = monotonic(), 0, message.acked
            while True:
                try:
                    return await handle(message)
                except Exception as error:
                    failures += 1
                    if not await self._wait_to_retry(message, error, failures, began, acked):
                        raise

        return retry

    async def _wait_to_retry(
        self, message: Message, error: Exception, failures: int, began: float, acked: bool | None
    ) -> bool:
        if failures > self._max_retries or not is_undecided(message, acked):
            return False
        if isinstance(error, RetryLater) or is_hopeless(error) or not self._covers(error):
            return False
        delay = self._backoff.delay(failures)
        if self._max_elapsed is not None and monotonic() + delay - began > self._max_elapsed:
            return False
        context = handler_context()
        context.log.info(
            "retrying in place", uuid=message.uuid, error=describe(error), retry_in=round(delay, 3)
        )
        await self._on_retry(message, error)
        with context.unless_stopping():
            await anyio.sleep(delay)
        if not is_undecided(message, acked):
            return False
        if (delivery := delivery_of(message)) is not None:
            delivery.retries += 1
        return True
