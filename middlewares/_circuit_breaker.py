"""Leaving a failing dependency alone for a while."""

import random
from collections.abc import Sequence
from datetime import timedelta
from time import monotonic

from headrace import HandlerFunc, Message, RetryLater
from headrace.lowlevel import check_count, check_duration, handler_context, is_hopeless
from headrace.middlewares._attempts import keep_here
from headrace.middlewares._callbacks import ErrorChoice, error_test

_LONGEST_SPREAD = 1.0


class CircuitBreaker:
    """Opens after `failures` different messages fail in a row. Then all wait, and spend no attempt.

    After `reset_after` seconds one call is let through. Its success closes the breaker, and its
    failure opens it again. One breaker is one circuit, however many handlers use it. `Reject` and
    `RetryLater` say nothing about the dependency, and count neither way. Nor do errors that `on`
    leaves out: it is an exception class, a tuple of them, or a predicate.

    A nack or a cancelled call is a failure, and so is a `RetryLater` that `counts`.
    """

    def __init__(
        self,
        failures: int = 5,
        reset_after: float | timedelta = 30.0,
        *,
        on: ErrorChoice = Exception,
    ) -> None:
        self._limit = check_count("failures", failures)
        self._reset_after = check_duration("reset_after", reset_after)
        self._counts = error_test(on)
        self._failed: set[str] = set()  # uuids, since the last success
        self._openings = 0
        self._open_until: float | None = None
        self._on_trial = False

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def circuit_breaker(message: Message) -> Sequence[Message]:
            is_trial, openings = self._admit(message), self._openings
            succeeded: bool | None = False
            try:
                outputs = await handle(message)
                succeeded = message.acked is not False
                return outputs
            except Exception as error:
                is_put_off = isinstance(error, RetryLater) and not error.counts
                if is_put_off or is_hopeless(error) or not self._counts(error):
                    succeeded = None
                raise
            finally:
                if is_trial:
                    self._on_trial = False
                # Ignore calls that started before the breaker last opened.
                if succeeded is not None and openings == self._openings and not message.withdrawn:
                    self._record(message, succeeded)

        return circuit_breaker

    def _admit(self, message: Message) -> bool:
        """Raise `RetryLater` if no call may start, or else say whether this one is the trial."""
        if self._open_until is None:
            return False
        left = max(self._open_until - monotonic(), 0.0)
        if left or self._on_trial:
            keep_here(message)  # Handing it back would only bring another to wait.
            # At random, or the oldest message would be every trial, and it may be a bad one.
            raise RetryLater(left + random.uniform(0, min(self._reset_after, _LONGEST_SPREAD)))
        self._on_trial = True
        return True

    def _record(self, message: Message, succeeded: bool) -> None:
        if succeeded:
            if self._open_until is not None:
                handler_context().log.info("circuit breaker closed")
            self._failed.clear()
            self._open_until = None
            return
        if self._open_until is None:
            self._failed.add(message.uuid)
        if len(self._failed) >= self._limit:
            self._openings += 1
            self._open_until = monotonic() + self._reset_after
            handler_context().log.warning(
                "circuit breaker open", failures=self._limit, retry_in=self._reset_after
            )
