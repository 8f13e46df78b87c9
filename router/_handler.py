"""A handler's life: subscribe, run, pause, drain, stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from structlog.contextvars import bind_contextvars

from headrace._arguments import check_instances
from headrace._context import HandlerContext, HandlerFunc, Middleware, running_handler
from headrace._errors import LifecycleError
from headrace._function import Function
from headrace._observer import Audience, Observer, State
from headrace._pipeline import RELEASE_GRACE, Pipeline, compose
from headrace._resources import Resources
from headrace._source import Source
from headrace._tasks import STRAYS_AS_ERRORS, Bell, EventLoop
from headrace.backend import Backlog, ChecksConnection, ReportsBacklog, Subscription


@dataclass(frozen=True, slots=True)
class HandlerStats:
    """A handler's counts in this process.

    Attributes:
        received: Messages fetched.
        acked: Messages acked.
        nacked: Attempts that ended without an ack.
        running: Calls in progress.
        waiting: Messages held that wait for a worker, a key, a back-off or their publish.
    """

    received: int = 0
    acked: int = 0
    nacked: int = 0
    running: int = 0
    waiting: int = 0


class Handler:
    """A function wired to a topic. `Router.add_handler` makes one.

    `stop`, `pause` and `resume` are plain calls, safe from any thread.
    """

    def __init__(
        self,
        function: Function,
        source: Source,
        context: HandlerContext,
        *,
        observers: Sequence[Observer],
        close_timeout: float,
        on_end: Callable[[Handler], None],
    ) -> None:
        self._function = function
        self._source = source
        self._context = context
        self._observers = observers
        self._audience = Audience(observers, context.info, context.log)
        self._close_timeout = close_timeout
        self._on_end = on_end
        self._middlewares: list[Middleware] = []
        self._state: State = "new"
        self._changed = Bell()
        self._loop: EventLoop | None = None
        self._pipeline: Pipeline | None = None
        self._error: Exception | None = None
        self._launched = self._started = self._paused = self._stopping = self._ended = False

    @property
    def name(self) -> str:
        """The name that it has in its router."""
        return self._context.info.name

    @property
    def state(self) -> State:
        """One of new, running, paused, stalled, reconnecting, stopping, stopped and failed."""
        return self._state

    def add_middleware(self, *middlewares: Middleware) -> None:
        """Wrap this handler alone, inside the router's middleware. The first is outermost."""
        check_instances("middleware", middlewares)
        if self._launched:
            raise LifecycleError(f"handler {self.name!r} has started: add middleware before that")
        self._middlewares += middlewares

    def stop(self) -> None:
        """Begin to drain, as a close does. Once it has stopped, its name is free again."""
        self._on_loop(self._stop, self._close_timeout)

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
        """Its counts at this moment."""
        if self._pipeline is None:
            return HandlerStats()
        flow = self._pipeline.flow
        running = flow.window.running
        waiting = 0 if self._ended else max(flow.window.held - running, 0)
        return HandlerStats(flow.received, flow.acked, flow.nacked, running, waiting)

    async def backlog(self) -> Backlog | None:
        """What its group has left to do, or None if the backend cannot tell."""
        source = self._source
        if source.group is None or not isinstance(source.subscriber, ReportsBacklog):
            return None
        return await source.subscriber.backlog(source.topic, source.group)

    def __repr__(self) -> str:
        return f"<Handler {self.name!r} on {self._source.topic!r}, {self._state}>"

    # The rest is the router's side.

    def _launch(self, outer: Sequence[Middleware]) -> None:
        self._launched = True
        self._loop = EventLoop()
        self._context.middlewares = (*outer, *self._middlewares)

    async def _run(self, resources: Resources) -> None:
        """Subscribe, wait for `_start`, and work until stopped. An error is kept in `_error`."""
        context, source = self._context, self._source
        running_handler.set(context)
        bind_contextvars(handler=self.name, topic=source.topic)
        try:
            with STRAYS_AS_ERRORS, context.overdue.scope(RELEASE_GRACE):
                await self._subscribe_and_work(resources)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._end()

    async def _subscribe_and_work(self, resources: Resources) -> None:
        context, source = self._context, self._source
        handle = self._function.as_handler(context.identity, source.concurrency)
        handle = compose(handle, context.middlewares)
        # A stop cuts subscribing short. Once subscribed, the pipeline decides what it cuts short.
        with context.closing.scope() as subscribing:
            publisher: object = context.info.publisher
            if publisher is not source.subscriber and isinstance(publisher, ChecksConnection):
                await publisher.check_connection()
            async with (
                resources.using([*context.middlewares, self._function.signature.func]),
                source.subscribe() as subscription,
            ):
                context.closing.spare(subscribing)
                await self._work(subscription, handle)

    async def _work(self, subscription: Subscription, handle: HandlerFunc) -> None:
        self._context.subscription = subscription
        pipeline = Pipeline(self._source, subscription, handle, self._context, self._audience)
        pipeline.flow.hooks.health = self._update_state
        self._pipeline = pipeline
        self._connect_observers()
        self._changed.ring()
        await self._changed.until(lambda: self._started or self._stopping)
        pipeline.hold(self._paused or self._stopping)
        await pipeline.run(self._source_ended)

    def _connect_observers(self) -> None:
        if self._observers and self._pipeline is not None:
            self._pipeline.flow.hooks.settled = partial(self._audience.tell, "settled")

    async def _wait_subscribed(self) -> None:
        await self._changed.until(lambda: self._pipeline is not None or self._ended)

    def _start(self) -> None:
        if not self._stopping and not self._ended:
            self._started = True
            self._update_state()

    def _source_ended(self, error: Exception | None) -> None:
        self._error = error
        if error is None and not self._stopping:
            self._context.log.warning("stopping, since the subscriber has closed or has no more")
        self._stop(self._close_timeout)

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
        if self._pipeline is not None:
            self._pipeline.hold(paused or self._stopping)
        self._update_state()

    def _end(self) -> None:
        self._ended = True
        self._update_state()
        self._on_end(self)

    def _unfinished(self) -> str:
        undone = [] if self._pipeline is None else self._pipeline.unfinished()
        return f"handler {self.name!r} {' and '.join(undone)}" if undone else ""

    def _on_loop(self, function: Callable[..., None], *args: object) -> None:
        if self._loop is None:
            function(*args)
        else:
            self._loop.call(function, *args)

    def _update_state(self) -> None:
        if (state := self._derive_state()) != self._state:
            self._state = state
            self._audience.tell("state_changed", state)
        self._changed.ring()

    def _derive_state(self) -> State:
        if self._ended:
            return "stopped" if self._error is None else "failed"
        if self._stopping:
            return "stopping"
        if self._pipeline is None or not self._started:
            return "new"
        if self._paused:
            return "paused"
        if self._pipeline.flow.link.down:
            return "reconnecting"
        return "stalled" if self._pipeline.flow.stalled else "running"
