"""A handler's life: subscribe, run, pause, drain, stop."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from structlog.contextvars import bind_contextvars

from headrace._calling.function import Function, as_handler, functions_in
from headrace._checks import check_instances
from headrace._context import Context, HandlerFunc, Middleware, running_context
from headrace._engine.atomic import AtomicOutputs
from headrace._engine.flow import Flow
from headrace._engine.outputs import Outputs
from headrace._engine.workers import Workers, noting_failures
from headrace._errors import ArgumentTypeError, HeadraceError, LifecycleError
from headrace._loops import EventLoop, Notifier
from headrace._message import Message
from headrace._observer import HandlerState
from headrace._resources import Resources
from headrace._tasks import CatchUnexpectedCancel, background
from headrace.backend import Backlog, ChecksConnection, ReportsBacklog, Subscription

# Once calls are out of time, clean-up gets five more seconds. Each step must end by its own mark,
# so that one that hangs leaves time for the next.
PUBLISH_GRACE = 1.5
COMMIT_GRACE = 2.5
RELEASE_GRACE = 4.0
PLUGIN_GRACE = 4.5
CLEAN_UP_GRACE = 5.0

_NAMED_CALLS = 10


@dataclass(frozen=True, slots=True)
class HandlerStats:
    """A handler's figures in this process.

    Attributes:
        received: Messages fetched.
        acked: Messages acked.
        nacked: Attempts that ended without an ack.
        running: Calls in progress.
        waiting: Messages held that wait for a worker, a key, a back-off or their publish.
        backing_off: Those of them that wait for another attempt, and so hold up their keys.
        longest_call: For how many seconds the oldest call in progress has run.
        skipped: Those of the acked messages that were events which no function takes.
    """

    received: int = 0
    acked: int = 0
    nacked: int = 0
    running: int = 0
    waiting: int = 0
    backing_off: int = 0
    longest_call: float = 0.0
    skipped: int = 0


class Handler:
    """A function wired to a topic. `Router.add_handler` makes one.

    `stop`, `pause`, `resume` and `stats` are plain calls, safe from any thread.
    """

    _workers: Workers

    def __init__(
        self,
        function: Function,
        context: Context,
        *,
        on_end: Callable[["Handler"], None],
    ) -> None:
        self._function = function
        self._context = context
        self._on_end = on_end
        self._state: HandlerState = "new"
        self._changed = Notifier()
        self._loop: EventLoop | None = None  # set at launch
        self._flow: Flow | None = None  # set once subscribed
        self._error: Exception | None = None
        self._started = self._paused = self._stopping = self._ended = False
        self._group_paused = False  # by an operator, apart from the program's own `pause`

    @property
    def name(self) -> str:
        """The name that it has in its router."""
        return self._context.name

    @property
    def state(self) -> HandlerState:
        """One of new, running, paused, stalled, reconnecting, stopping, stopped and failed."""
        return self._state

    def add_middleware(self, *middlewares: Middleware) -> None:
        """Wrap this handler alone, inside the router's middleware. The first is outermost."""
        check_instances("middleware", middlewares)
        if self._launched:
            raise LifecycleError(f"handler {self.name!r} has started: add middleware before that")
        self._context.middlewares += middlewares

    def stop(self) -> None:
        """Begin to drain, as a close does. Once it has stopped, its name is free again."""
        self._on_loop(self._stop, self._context.close_timeout)

    def pause(self) -> None:
        """Fetch nothing and start no call until `resume`. What is held stays held."""
        self._on_loop(self._pause, True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._on_loop(self._pause, False)

    async def wait_started(self) -> None:
        """Wait until it is subscribed and running. Raises if it ends without getting there."""
        await self._changed.until(lambda: self._started or self._ended)
        if not self._started:
            raise LifecycleError(f"handler {self.name!r} ended before it started") from self._error

    async def wait_stopped(self) -> None:
        """Wait until it has stopped or failed, and has handed back what it held."""
        await self._changed.until(lambda: self._ended)

    def stats(self) -> HandlerStats:
        """Its figures at this moment."""
        if (flow := self._flow) is None:
            return HandlerStats()
        if self._ended:
            return HandlerStats(
                flow.received, flow.acked, flow.nacked, skipped=self._context.skipped
            )
        running = flow.window.running
        return HandlerStats(
            *(flow.received, flow.acked, flow.nacked, running),
            waiting=max(flow.window.held - running, 0),
            backing_off=len(flow.redelivery),
            longest_call=self._workers.longest_call,
            skipped=self._context.skipped,
        )

    async def backlog(self) -> Backlog | None:
        """What its group has left to do, or None if the backend cannot tell."""
        context = self._context
        if context.group is None or not isinstance(context.subscriber, ReportsBacklog):
            return None
        return await context.subscriber.backlog(context.topic, context.group)

    def __repr__(self) -> str:
        return f"<Handler {self.name!r} on {self._context.topic!r}, {self._state}>"

    # The rest is the router's side.

    @property
    def _launched(self) -> bool:
        return self._loop is not None

    def _launch(self, outer: Sequence[Middleware]) -> None:
        self._loop = EventLoop()
        self._context.middlewares[:0] = outer

    async def _run(self, resources: Resources) -> None:
        """Subscribe, wait for `_start`, and work until stopped. An error is kept in `_error`."""
        running_context.set(self._context)
        bind_contextvars(handler=self.name, topic=self._context.topic)
        try:
            with CatchUnexpectedCancel(), self._context.overdue.scope(RELEASE_GRACE):
                await self._subscribe_and_work(resources)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._end()

    async def _subscribe_and_work(self, resources: Resources) -> None:
        context = self._context
        handle = _compose(as_handler(self._function, context), context.middlewares)
        # A stop cuts subscribing short. Once subscribed, `_work` decides what it cuts short.
        with context.closing.scope() as subscribing:
            publisher: object = context.publisher
            if publisher is not context.subscriber and isinstance(publisher, ChecksConnection):
                await publisher.check_connection()
            for check in context.start_checks:
                await check()
            for function in functions_in(self._function):
                await function._prepare(context)
            async with (
                resources.using([*context.middlewares, self._function.func]),
                context.subscribe() as context.subscription,
            ):
                context.closing.exempt(subscribing)
                await self._work(context.subscription, handle)

    async def _work(self, subscription: Subscription, handle: HandlerFunc) -> None:
        """Work until the handler is closing, then drain the stages from the inside out."""
        context = self._context
        flow = Flow(
            context, subscription, on_runnable=lambda: workers.wake(), on_health=self._update_state
        )
        outputs = (AtomicOutputs if context.atomic else Outputs)(flow, context)
        workers: Workers = Workers(flow, handle, outputs, context.log)
        self._workers, self._flow = workers, flow
        self._changed.notify()
        await self._changed.until(lambda: self._started or self._stopping)
        self._pause(self._paused)
        async with background(*context.loops) as tasks, AsyncExitStack() as stages:
            context.spawn = partial(cast(Any, copy_context().run), tasks.start_soon)
            for stage, grace in ((flow, COMMIT_GRACE), (outputs, PUBLISH_GRACE), (workers, 0.0)):
                stages.enter_context(context.overdue.scope(grace))
                await stages.enter_async_context(stage.running())
            with context.closing.scope():
                await self._fetch_to_the_end(flow)
        if not context.stopping:
            raise HeadraceError("one of the handler's tasks was cancelled from outside")

    async def _fetch_to_the_end(self, flow: Flow) -> None:
        try:
            await flow.fill()
        except Exception as error:
            self._error = error
        if self._error is None and not self._stopping:
            self._context.log.warning("stopping, since the subscriber has closed or has no more")
        self._stop(self._context.close_timeout)

    async def _wait_subscribed(self) -> None:
        await self._changed.until(lambda: self._flow is not None or self._ended)

    def _start(self) -> None:
        if not self._stopping and not self._ended:
            self._started = True
            self._update_state()

    def _stop(self, timeout: float) -> None:
        if self._ended:
            return
        self._stopping = True
        if not self._launched:
            self._end()
            return
        self._context.closing.set(0)
        self._context.overdue.set(timeout)
        self._pause(True)

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        if self._flow is not None:
            self._flow.pause(paused or self._group_paused or self._stopping)
        self._update_state()

    def _pause_group(self, paused: bool) -> None:
        if paused != self._group_paused:
            self._group_paused = paused
            self._pause(self._paused)

    def _end(self) -> None:
        self._ended = True
        self._update_state()
        self._on_end(self)

    def _unfinished(self) -> str:
        """In words, what a close that ran out of time has left undone."""
        if self._flow is None:
            return ""
        undone = []
        if calls := self._workers.interrupted:
            more = f" and {len(calls) - _NAMED_CALLS} more" if len(calls) > _NAMED_CALLS else ""
            undone.append(f"was still running {', '.join(calls[:_NAMED_CALLS])}{more}")
        if n := self._flow.window.unpublished:
            undone.append(f"had not published the outputs of {n} message(s), lost if acked early")
        if n := self._flow.window.uncommitted:
            undone.append(f"had not committed {n} ack(s)")
        return f"handler {self.name!r} {' and '.join(undone)}" if undone else ""

    def _on_loop(self, function: Callable[..., None], *args: object) -> None:
        if self._loop is None:
            function(*args)
        else:
            self._loop.call(function, *args)

    def _update_state(self) -> None:
        if (state := self._derive_state()) != self._state:
            self._state = state
            self._context.tell_observers("state_changed", state)
        self._changed.notify()

    def _derive_state(self) -> HandlerState:
        if self._ended:
            return "stopped" if self._error is None else "failed"
        if self._stopping:
            return "stopping"
        if self._flow is None or not self._started:
            return "new"
        if self._paused or self._group_paused:
            return "paused"
        if self._flow.broker.down:
            return "reconnecting"
        return "stalled" if self._flow.stalled else "running"


def _compose(handle: HandlerFunc, middlewares: Sequence[Middleware]) -> HandlerFunc:
    """Wrap `handle` in the middlewares, the first outermost. The result is an `async def`."""
    is_users = False  # The function notes its own failures, and built-ins leave nothing on a task.
    for middleware in reversed(middlewares):
        handle = middleware(noting_failures(handle) if is_users else handle)
        is_users = not getattr(middleware, "__module__", "").startswith("headrace.")
        if not callable(handle):
            raise ArgumentTypeError(
                f"the middleware {middleware!r} must take a handler function and return one, "
                f"but returned {type(handle).__name__}"
            )
    if inspect.iscoroutinefunction(handle):
        return handle

    async def as_coroutine(message: Message) -> Sequence[Message]:
        return await handle(message)

    return as_coroutine
