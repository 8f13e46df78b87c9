"""What headrace raises, and the two verdicts that a function can raise."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from headrace._text import printable

_LONGEST_TEXT = 10_000


class HeadraceError(Exception):
    """The root of headrace's errors."""


class ArgumentError(HeadraceError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(HeadraceError, TypeError):
    """An argument is the wrong kind of thing."""


class LifecycleError(HeadraceError, RuntimeError):
    """A call came too early or too late."""


class MissingExtraError(HeadraceError, ImportError):
    """A feature's optional dependency is not installed."""


class BrokerError(HeadraceError):
    """A broker could not be reached, or refused a request.

    A handler rides it out with back-off, unless it is `permanent`: then `Router.run` raises it.
    """

    def __init__(self, reason: str, *, permanent: bool = False) -> None:
        super().__init__(reason)
        self.permanent = permanent


class CloseTimeoutError(HeadraceError):
    """A close ran out of time. The messages that it names are unacked, and will come back."""


class Reject(HeadraceError):
    """Raise it from a function when no retry can help. A `PoisonQueue` acts on it at once."""

    def __init__(self, reason: str = "rejected") -> None:
        super().__init__(reason)
        self.reason = reason


class RemoteError(HeadraceError):
    """The handler rejected a request. The text is its reason."""


class Undeliverable(Reject):
    """An output cannot be published, for a reason found after the middleware had returned."""


class EarlierError(HeadraceError):
    """Stands in for a `last_error` that was stored with its message, and has that error's text.

    Attributes:
        hopeless: Whether no retry could help, as after a `Reject`.
    """

    def __init__(self, text: str, *, hopeless: bool = False) -> None:
        super().__init__(text)
        self.hopeless = hopeless


class AlreadyHandled(HeadraceError):
    """An inbox has a record of `message`. Let it leave the function: the message is then acked."""

    def __init__(self, message: object) -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return f"{self.message!r} has been marked as handled before"


class RetryLater(HeadraceError):
    """Raise it from a function to get the message again after `seconds`.

    It spends no attempt, unless it `counts`: then it is a failure that chooses its own wait.
    """

    def __init__(self, seconds: float | timedelta, counts: bool = False) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise ArgumentError(f"RetryLater takes a number of seconds, 0 or more, not {seconds!r}")
        super().__init__(seconds, counts)
        self.seconds: float = seconds
        self.counts = counts

    def __str__(self) -> str:
        return f"retry in {self.seconds:g} s"


class Limited(RetryLater):
    """A rate limit has no room for `retry_after` seconds.

    If it leaves a function, the message comes again then, and spends no attempt.
    """

    def __init__(self, retry_after: float, key: str | None = None) -> None:
        super().__init__(retry_after)
        self.args = (retry_after, key)
        self.retry_after = retry_after
        self.key = key

    def __str__(self) -> str:
        return f"the limit is reached: retry in {self.retry_after:.3g} s"


def describe(error: BaseException) -> str:
    """An error's type and text, as in a traceback's last line, and fit to show or store."""
    try:
        text = printable(str(error), limit=_LONGEST_TEXT)
    except Exception:
        text = "(its text cannot be shown)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def traceback_of(error: BaseException) -> str:
    """An error's traceback, fit to show or store. It has no local variables."""
    parts = traceback.format_exception(error)
    return "".join(printable(part, keep="\n", limit=_LONGEST_TEXT) for part in parts).rstrip()


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name!r} is not installed: install headrace with its {extra!r} extra, "
            f"headrace[{extra}]",
            name=error.name,
        ) from error
