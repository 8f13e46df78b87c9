"""What code can learn about the handler that it runs in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from headrace._errors import LifecycleError, RetryLater
from headrace._log import SparingLog
from headrace._message import Message
from headrace._tasks import Deadline
from headrace.backend import Publisher, Subscription

HandlerFunc = Callable[[Message], Awaitable[Sequence[Message]]]
Middleware = Callable[[HandlerFunc], HandlerFunc]


@dataclass(frozen=True, slots=True)
class HandlerInfo:
    """A handler's names, and its publisher."""

    name: str
    group: str | None
    subscriber_name: str
    publisher_name: str | None
    subscribe_topic: str
    publish_topic: str | None
    publisher: Publisher | None = field(repr=False)


@dataclass(slots=True, kw_only=True, eq=False)
class HandlerContext:
    """What the built-in middleware and wrappers may know beyond `HandlerInfo`.

    Attributes:
        identity: The group, or for a private reader the name that its group would have had.
        middlewares: All of them, outermost first.
        router_publisher: The router's own backend, if it can publish.
        closing: Passes when the handler begins to stop.
        overdue: Passes when running calls are out of time.
    """

    info: HandlerInfo
    identity: str
    concurrency: int
    atomic: bool = False
    router_publisher: Publisher | None
    log: SparingLog
    middlewares: Sequence[Middleware] = ()
    subscription: Subscription | None = None
    closing: Deadline = field(default_factory=Deadline)
    overdue: Deadline = field(default_factory=Deadline)

    @contextmanager
    def unless_closing(self) -> Iterator[None]:
        """Cut a wait short when the handler begins to stop; the message spends no attempt."""
        with self.closing.scope() as scope:
            yield
        if scope.cancelled_caught:
            raise RetryLater(0)


running_handler: ContextVar[HandlerContext] = ContextVar("headrace.handler")


def handler_context() -> HandlerContext:
    """The running handler's context. It is also set while its middleware is being composed."""
    try:
        return running_handler.get()
    except LookupError:
        raise LifecycleError(
            "no handler is running here: call this from a handler's function or middleware"
        ) from None


def current_handler() -> HandlerInfo:
    """The handler whose function or middleware is running. Anywhere else it is an error."""
    return handler_context().info
