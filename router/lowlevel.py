"""For writing middlewares, plugins and tools. The built-in ones use nothing else."""

import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from headrace._calling.function import Function, functions_in
from headrace._calling.process_parent import on_worker_start
from headrace._calling.wrapping import wrap_calls
from headrace._checks import (
    check_backend,
    check_callable,
    check_count,
    check_duration,
    check_name,
    check_seconds,
)
from headrace._codec import as_event, check_arrival, convert, output_uuid
from headrace._context import Middleware, OrderBy, current_context, running_function
from headrace._engine.held import Held
from headrace._errors import describe, needs_extra, traceback_of
from headrace._events import events_in
from headrace._fleet import Fleet, Move, Replica
from headrace._handler import Handler
from headrace._json import json_schema
from headrace._log import Log
from headrace._loops import Notifier, fork_safe_lock
from headrace._message import REQUEUED_FOR, Delivery, Message, current_message, delivery_of
from headrace._observer import HandlerInfo, Observer
from headrace._requester import ReplyMetadata
from headrace._router import Router, RouterContext
from headrace._steps import Steps
from headrace._tasks import background, task_group
from headrace._text import escaped, printable
from headrace.backend._contract import Publisher, Subscriber, Subscription, is_hopeless

__all__ = [
    "REQUEUED_FOR",
    "Delivery",
    "Fleet",
    "Function",
    "HandlerContext",
    "Log",
    "Move",
    "Notifier",
    "Replica",
    "ReplyMetadata",
    "RouterContext",
    "Steps",
    "abandon_threads_at_exit",
    "as_event",
    "background",
    "check_arrival",
    "check_backend",
    "check_callable",
    "check_count",
    "check_duration",
    "check_name",
    "check_seconds",
    "convert",
    "current_message",
    "delivery_of",
    "describe",
    "escaped",
    "events_in",
    "fork_safe_lock",
    "functions_of",
    "handler_context",
    "is_hopeless",
    "json_schema",
    "marking",
    "name_part",
    "needs_extra",
    "on_worker_start",
    "output_uuid",
    "printable",
    "router_context",
    "task_group",
    "traceback_of",
    "wrap_calls",
]

_EXIT_GRACE = 1.0


class HandlerContext(Protocol):
    """What middleware may know of its handler. It may add to its lists.

    Attributes:
        close_timeout: For how many seconds a close waits for its running calls.
        events: The names of the events that it takes. Empty if it takes any message.
        log: Writes to the router's logger, with the handler's name and topic.
        loops: Each runs in a task of its own, until the handler has drained.
        middlewares: Outermost first. The router's are added when the handler starts.
        observers: Those that are told of this handler.
        order_by: As given to `add_handler`, with the default filled in.
        router_publisher: The router's own backend, if it can publish.
        start_checks: Awaited before it subscribes. An error from one fails its start.
        steps_for: Set it to say where a message's steps are kept. Deleting them is then yours.
        subscriber: The backend that it reads from.
        subscription: Its subscription, once it has one.
    """

    close_timeout: float
    events: Collection[str]
    log: Log
    loops: list[Callable[[], Coroutine[Any, Any, None]]]
    middlewares: list[Middleware]
    observers: list[Observer]
    order_by: OrderBy | None
    router_publisher: Publisher | None
    start_checks: list[Callable[[], Awaitable[object]]]
    steps_for: Callable[[Message], Steps] | None
    subscriber: Subscriber | None
    subscription: Subscription | None

    @property
    def info(self) -> HandlerInfo:
        """Its names, and its publisher."""

    @property
    def stopping(self) -> bool:
        """Whether the handler has begun to stop, and so starts no more calls."""

    def unless_stopping(self) -> AbstractContextManager[None]:
        """Cuts a wait short with `RetryLater(0)` when the handler begins to stop."""

    def fill_in(self, outputs: Sequence[Message], source: Message) -> list[Message]:
        """The outputs with their default keys and uuids. Call it before you copy or read them."""


def handler_context(handler: Handler | None = None) -> HandlerContext:
    """The context of `handler`, by default the one whose middleware is being composed or run.

    Outside any handler it is a stand-in with no backends, so that middleware works in unit tests.
    """
    return current_context() if handler is None else handler._context


def functions_of(handler: Handler) -> list[Function]:
    """The users' functions that a handler calls: its own, or those inside a wrapper."""
    return functions_in(handler._function)


def marking(message: Message) -> tuple[str, str, str]:
    """For an inbox that is about to record `message`: the group, topic and uuid to record.

    If it has them already, it raises `AlreadyHandled(message)`. The call may return no outputs.
    """
    message._marks += 1
    held = message._delivery
    context = held.flow.context if isinstance(held, Held) else current_context()
    group = context.group or context.identity
    if function := running_function.get(None):
        group += f"/{function}"
    return group, context.info.subscribe_topic, message.uuid


def name_part(name: str) -> None:
    """Give the running task steps and inbox records of its own, as one of a call's parts."""
    running_function.set(f"{running_function.get('')}#{name}")


def router_context(router: Router) -> RouterContext:
    """The context of `router`."""
    return router._context


def abandon_threads_at_exit() -> None:
    """Have the process end with status 1 if threads keep it alive a second after its main one.

    Python waits at exit for every thread, even one that a forced close has abandoned.
    """

    def watch() -> None:
        threading.main_thread().join()
        time.sleep(_EXIT_GRACE)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
