"""The router: what users build their services from.

A run goes through phases. It starts by entering the plugins and subscribing every handler, and only
then lets any fetch. A close drains the handlers, leaves the plugins and closes the backends, each
step by a deadline. All this happens in a task of its own, beside the caller's.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import timedelta
from types import EllipsisType, MappingProxyType
from typing import Any, Literal, Self, TypeVar, Unpack, cast

import anyio

from headrace._backoff import DEFAULT_REDELIVERY, Backoff
from headrace._blueprint import Blueprint
from headrace._calling.function import Function, check_arguments, functions_in
from headrace._checks import check_backend, check_duration, check_instances, check_name
from headrace._codec import Codec, check_codec
from headrace._context import (
    DEFAULT_CLOSE_TIMEOUT,
    Context,
    Middleware,
    OnFailure,
    Options,
    OrderBy,
    ReadingOptions,
    by_key,
)
from headrace._errors import (
    ArgumentError,
    ArgumentTypeError,
    CloseTimeoutError,
    LifecycleError,
    describe,
)
from headrace._events import add_events, events_in
from headrace._fleet import Reporter
from headrace._handler import CLEAN_UP_GRACE, PLUGIN_GRACE, Handler
from headrace._log import Log, Logger, Sink, router_sink
from headrace._loops import Notifier
from headrace._observer import Observer
from headrace._resources import Resources, RouterScope
from headrace._tasks import Deadline, raise_all, supervised, task_group
from headrace.backend import Publisher, Start, Store, StoreLink, Subscriber, link_store
from headrace.backend._sharing import Share

F = TypeVar("F", bound=Callable[..., Any])

_Phase = Literal["new", "starting", "running", "closing", "closed"]

_enclosing: ContextVar[tuple[Router, ...]] = ContextVar("headrace.routers", default=())
_NO_PUBLISHER: Any = object()


@dataclass(frozen=True, slots=True)
class RouterContext:
    """What plugins may know of a router.

    Attributes:
        log: Writes to the router's logger, with its name.
        middlewares: For the handlers that have yet to start, outermost first. It may be changed.
        plugins: In the order in which they are called.
    """

    log: Log
    middlewares: list[Middleware] = field(default_factory=list)
    plugins: list[Callable[[Router], object]] = field(default_factory=list)


class Router:
    """Wires subscribers to functions, acks for them, and publishes what they return.

    Args:
        name: Begins each handler's default group, so keep it the same across restarts.
        pubsub: The backend of every handler that names no other.
        store: A bus or a URL, for the results of steps and for its reports to operators. By default
            `pubsub` if it can keep records, or else a handler's subscriber or a bot's spool.
        close_timeout: How long a close waits for running calls.
        close_when_idle: Close when the last handler has stopped.
        close_pubsubs: At the end of a close, close each backend that no other router is using.
        logger: A structlog logger for it and its backends, in place of the default one.
        codec: The format of payloads, in place of JSON, for every handler that names no other.
    """

    def __init__(
        self,
        name: str,
        pubsub: Subscriber | Publisher | None = None,
        *,
        store: Store | str | None = None,
        close_timeout: float | timedelta = DEFAULT_CLOSE_TIMEOUT,
        close_when_idle: bool = True,
        close_pubsubs: bool = True,
        logger: Logger | None = None,
        codec: Codec | None = None,
    ) -> None:
        self._name = check_name("the router's name", name)
        if pubsub is not None:
            check_backend("pubsub", pubsub, "publish" if _publishes(pubsub) else "subscribe")
        if logger is not None and not hasattr(logger, "bind"):
            raise ArgumentTypeError("logger must be a structlog logger: see structlog.wrap_logger")
        check_codec(codec)
        self._pubsub = pubsub
        self._codec = codec
        self._store = link_store("Router", store, default=pubsub)
        self._was_given_store = store is not None
        self._publisher = cast(Publisher, pubsub) if _publishes(pubsub) else None
        self._close_timeout = check_duration("close_timeout", close_timeout, allow_zero=True)
        self._close_when_idle = close_when_idle
        self._close_pubsubs = close_pubsubs
        self._sink = Sink(logger)
        self._context = RouterContext(self._sink.log(router=name))
        self._handlers: dict[str, Handler] = {}
        self._scope = RouterScope()
        self._observers: list[Observer] = []
        self._backends: dict[int, Publisher | Subscriber] = {}
        self._shares: dict[int, Share] = {}  # from its start, so that an unused router holds none
        self._phase: _Phase = "new"
        self._has_run = False
        self._changed = Notifier()
        self._closing, self._overdue = Deadline(), Deadline()
        self._errors: list[Exception] = []
        self._unfinished: list[str] = []
        self._timeout_error: CloseTimeoutError | None = None
        self._own(pubsub)

    @property
    def name(self) -> str:
        """The name that it was given."""
        return self._name

    @property
    def handlers(self) -> Mapping[str, Handler]:
        """A snapshot of the handlers, by name. One that stopped before the close is not in it."""
        return MappingProxyType(dict(self._handlers))

    @property
    def overrides(self) -> MutableMapping[Callable[..., Any], Callable[..., Any]]:
        """For tests: by a dependency's factory, another to use in its place."""
        return self._scope.overrides

    @property
    def is_running(self) -> bool:
        """Whether it has started, and no close has begun."""
        return self._phase == "running"

    @property
    def is_closed(self) -> bool:
        """Whether a close has ended."""
        return self._phase == "closed"

    def add_handler(
        self,
        name: str,
        func: Callable[..., Any],
        *,
        topic: str,
        publish_to: str | None = None,
        subscriber: Subscriber | None = None,
        publisher: Publisher | None = None,
        group: str | EllipsisType | None = ...,
        start: Start | None = None,
        concurrency: int | None = None,
        order_by: OrderBy | EllipsisType | None = ...,
        prefetch: int | None = None,
        redelivery: Backoff = DEFAULT_REDELIVERY,
        middlewares: Iterable[Middleware] = (),
        atomic: bool = False,
        on_failure: OnFailure | None = None,
        codec: Codec | None = None,
    ) -> Handler:
        """Call `func` for each message of `topic`. On a running router, follow with `run_handlers`.

        Args:
            name: Unique in this router.
            func: Its first parameter's annotation says what it gets: `Message`, `bytes`, `str`,
                or a type to decode from JSON. A second, annotated `Message`, gets the message.
                What it returns is published. A plain `def` runs in a thread.
            topic: The topic to read.
            publish_to: The topic for outputs that have no `to`.
            subscriber: The backend to read from, if not the router's.
            publisher: The backend to publish to, if not the router's.
            group: Members of a group share its messages. By default `"<router>.<handler>"`;
                None reads privately, as a broadcast.
            start: Where a new group or a private reader begins.
            concurrency: How many calls run at once. By default 1, or what a wrapper suggests.
            order_by: Gives a message's key, a list or tuple of keys, or None. By default
                `Message.key`; None turns ordering off.
            prefetch: The most messages to hold unacked. By default 1,000, or twice `concurrency`.
            redelivery: The waits between a message's attempts.
            middlewares: For this handler alone, the first outermost.
            atomic: Store the outputs and the ack in one step, so that each output is stored
                exactly once. Only within one Redis, SQLite file or Postgres schema.
            on_failure: Called with the handler and the error, if the handler cannot start or its
                backend fails for good. Then only this handler stops, and not the router.
            codec: The format of its payloads, if not the router's.
        """
        self._require_open("add a handler")
        if check_name("a handler's name", name) in self._handlers:
            raise ArgumentError(
                f"router {self.name!r} already has a handler named {name!r}: choose another "
                "name, or stop that one and await its wait_stopped()"
            )
        publisher = self._publisher_for(name, publisher, publish_to)
        if subscriber is None and (subscriber := cast(Subscriber | None, self._pubsub)) is None:
            raise ArgumentError(
                f"nothing can read {topic!r}: pass subscriber=, or give the Router a pubsub"
            )
        if not isinstance(middlewares, Iterable):
            raise ArgumentTypeError("middlewares must be a list: put the middleware in brackets")
        # A wrapper, such as `in_batches`, suggests the settings that suit it.
        suggested = getattr(func, "__dict__", {}).get("handler_defaults", {})
        default_group = f"{self.name}.{name}"
        group = default_group if group is ... else group
        context = Context(
            name=name,
            topic=topic,
            identity=group or default_group,
            subscriber=subscriber,
            group=group,
            start=start,
            concurrency=suggested.get("concurrency", 1) if concurrency is None else concurrency,
            order_by=suggested.get("order_by", by_key) if order_by is ... else order_by,
            prefetch=prefetch,
            redelivery=redelivery,
            publisher=publisher,
            publish_to=publish_to,
            atomic=atomic,
            on_failure=on_failure,
            find_store=self._store_for(subscriber).get,
            codec=self._codec if codec is None else codec,
            close_timeout=self._close_timeout,
            router_publisher=self._publisher,
            log=self._sink.log(router=self.name, handler=name, topic=topic),
            observers=list(self._observers),
            router_scope=self._scope,
        )
        context.check()
        check_arguments(function := Function(func))
        for each in functions_in(function) if context.codec is None else ():
            each._reader  # noqa: B018  It refuses a type that JSON cannot hold.
        context.events = {name for each in functions_in(function) for name in each.events}
        context.in_batches = any(each.reads == "batch" for each in functions_in(function))
        handler = Handler(function, context, on_end=self._handler_ended)
        handler.add_middleware(*middlewares)
        self._check_event_names(handler)
        self._check_shared_group(context)
        self._handlers[name] = handler
        self._own(subscriber)
        self._own(context.publisher)
        return handler

    def add_no_publisher_handler(
        self, name: str, func: Callable[..., Any], *, topic: str, **options: Unpack[ReadingOptions]
    ) -> Handler:
        """As `add_handler`, for a function that must return nothing."""
        if unknown := options.keys() - ReadingOptions.__optional_keys__:
            raise ArgumentTypeError(
                f"add_no_publisher_handler takes no {min(unknown)}=: see add_handler"
            )
        return self.add_handler(name, func, topic=topic, publisher=_NO_PUBLISHER, **options)

    def handler(self, name: str, *, topic: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """`add_handler` as a decorator, which gives the function back unchanged."""

        def register(func: F) -> F:
            self.add_handler(name, func, topic=topic, **options)
            return func

        return register

    def include(self, *blueprints: Blueprint) -> None:
        """Add each blueprint's handlers, as `add_handler` would."""
        for blueprint in blueprints:
            if not isinstance(blueprint, Blueprint):
                raise ArgumentTypeError(
                    f"include takes a Blueprint, not {type(blueprint).__name__}"
                )
            for name, (func, topic, options) in blueprint._handlers.items():
                self.add_handler(name, func, topic=topic, **options)

    def add_middleware(self, *middlewares: Middleware) -> None:
        """Wrap every handler that starts from now on. The first added is outermost."""
        check_instances("middleware", middlewares)
        self._require_open("add middleware")
        self._context.middlewares.extend(middlewares)

    def add_plugin(self, *plugins: Callable[[Router], object]) -> None:
        """Have each plugin called with the router at start, in order, before any subscription.

        One may return an awaitable, or an async context manager that is left after the drain.
        """
        check_instances("plugin", plugins)
        if self._phase not in ("new", "starting"):
            raise LifecycleError(f"router {self.name!r} has started: add plugins before run()")
        self._context.plugins.extend(plugins)

    def observe(self, observer: Observer) -> None:
        """Tell `observer` of every publish, settlement and change of state from now on."""
        if not isinstance(observer, Observer):
            raise ArgumentTypeError("observer must be an instance of a subclass of Observer")
        self._observers.append(observer)
        for handler in self._handlers.values():
            handler._context.observers.append(observer)

    async def run(self) -> None:
        """Run until closed. If it is cancelled, so are the calls; finished work is committed."""
        async with self._running():
            await self._changed.until(lambda: self.is_closed)

    async def __aenter__(self) -> Self:
        """Run during the block. If the router fails, the block is cancelled and that is raised."""
        self._block: AbstractAsyncContextManager[None] = self._running()
        await self._block.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._block.__aexit__(*exc_info)

    async def wait_running(self) -> None:
        """Wait until every handler is subscribed. Raises if the router closes before that."""
        await self._changed.until(lambda: self._has_run or self.is_closed)
        if not self._has_run:
            cause = self._errors[0] if self._errors else None
            raise LifecycleError(f"router {self.name!r} closed before it was running") from cause

    async def run_handlers(self) -> None:
        """Start the handlers added since the last start, and return once they are running.

        If one cannot subscribe, its error is raised and the new ones are removed; the rest run on.
        """
        self._require_open("start handlers")
        if self._phase == "new":
            raise LifecycleError(f"router {self.name!r} is not running: run() starts its handlers")
        if not self._has_run:
            if self in _enclosing.get():
                return  # A plugin is asking, and the start that it holds up will do the job.
            await self.wait_running()
        await self._start_handlers()

    async def close(self, *, timeout: float | timedelta | None = None) -> None:
        """Drain every handler, leave the plugins and close the backends.

        From inside a handler or a plugin, it only asks for the close and returns.

        Args:
            timeout: In place of `close_timeout`. It can shorten a close that has already begun.

        Raises:
            CloseTimeoutError: Calls had to be cancelled, or their results could not be stored.
        """
        if timeout is not None:
            timeout = check_duration("timeout", timeout, allow_zero=True)
        never_ran = self._phase == "new"
        self._begin_close(timeout)
        if never_ran:
            await self._finish()
            raise_all(self._errors)
        if self in _enclosing.get():
            return
        await self._changed.until(lambda: self.is_closed)
        if self._timeout_error is not None:
            raise self._timeout_error

    def __repr__(self) -> str:
        return f"<Router {self.name!r}, {self._phase}>"

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        self._require_open("run")
        if self._phase != "new":
            raise LifecycleError(f"router {self.name!r} is already running: run it only once")
        self._phase = "starting"
        self._take_shares()
        async with supervised(self._serve, self._begin_close):
            await self._changed.until(
                lambda: self._has_run or (self.is_closed and not self._errors)
            )
            yield

    async def _serve(self) -> None:
        """Run until closed, and raise what went wrong."""
        _enclosing.set((*_enclosing.get(), self))
        router_sink.set(self._sink)
        handlers, log = self._handlers.values(), self._context.log
        self._reporter = Reporter(self.name, handlers, self._find_store, log)
        try:
            with self._overdue.scope(PLUGIN_GRACE) as leaving:
                async with (
                    task_group() as self._tasks,
                    self._reporter.running(),
                    AsyncExitStack() as plugins,
                ):
                    self._resources = Resources(self._tasks, self._fail)
                    try:
                        await self._start(plugins)
                        await self._changed.until(lambda: self._phase == "closing")
                    except Exception as error:
                        self._fail(error)
                    for handler in list(self._handlers.values()):
                        await handler.wait_stopped()
            if leaving.cancelled_caught:
                self._unfinished.append("a plugin or middleware did not finish its clean-up")
        finally:
            await self._finish()
        raise_all([*self._errors, *filter(None, [self._timeout_error])])

    async def _start(self, entered: AsyncExitStack) -> None:
        with self._closing.scope():
            for plugin in self._context.plugins:  # One may add others, which come in their turn.
                if inspect.isawaitable(result := plugin(self)):
                    result = await result
                if isinstance(result, AbstractAsyncContextManager):
                    await entered.enter_async_context(self._resources.using([result]))
            await entered.enter_async_context(self._scope.running(self._resources))
            self._variables = copy_context()
            if self._phase == "starting":
                await self._start_handlers()
        if self._phase == "starting":
            self._has_run = True
            self._enter("running")
            self._context.log.info("router running", handlers=list(self._handlers))

    async def _start_handlers(self) -> None:
        """Subscribe every new handler, and only then let them fetch. All start, or none."""
        earlier = [handler for handler in self._handlers.values() if handler._launched]
        batch = [handler for handler in self._handlers.values() if not handler._launched]
        for handler in batch:
            handler._launch(self._context.middlewares)
            # With the router's context variables, so as to inherit none from whoever started it.
            self._variables.run(self._tasks.start_soon, handler._run, self._resources)
        try:
            for handler in batch:
                await handler._wait_subscribed()
                if handler._error is not None and handler._context.on_failure is None:
                    raise handler._error
            await self._reporter.prepare()
        except BaseException:
            for handler in batch:
                handler._stop(self._close_timeout)
            for handler in batch:
                await handler.wait_stopped()
            raise
        for handler in batch:
            handler._start()
        for handler in earlier:  # Another task may be starting these.
            with suppress(LifecycleError):
                await handler.wait_started()

    def _check_shared_group(self, new: Context) -> None:
        """Handlers of one group split its messages, and each acks the events that it skips."""
        sharing = [
            other
            for handler in self._handlers.values()
            if (other := handler._context).group == new.group is not None
            and other.topic == new.topic
            and repr(other.subscriber) == repr(new.subscriber)
            and not handler._stopping
        ]
        for other in sharing:
            if other.events != new.events:
                raise ArgumentError(
                    f"handlers {other.name!r} and {new.name!r} take different events, but share "
                    f"the group {new.group!r} on {new.topic!r}, so each would ack the other's: "
                    "give their functions to one handler with by_type, or use a group for each"
                )
        if sharing:
            self._context.log.warning(
                "handlers share a topic and a group, so each gets only some of the messages",
                handlers=[each.name for each in (*sharing, new)],
                topic=new.topic,
                group=new.group,
                hint="give each its own group, or use one handler and raise its concurrency",
            )

    def _handler_ended(self, handler: Handler) -> None:
        unfinished, log = handler._unfinished(), self._context.log
        if handler._error is not None:
            log.error("handler failed", handler=handler.name, error=describe(handler._error))
            if handler._context.on_failure is not None:
                self._variables.run(self._tasks.start_soon, _report_failure, handler)
            elif handler._started:
                self._fail(handler._error)
        elif unfinished and self._phase == "closing":
            self._unfinished.append(unfinished)
        elif unfinished:
            log.error("handler stopped by force", handler=handler.name, reason=unfinished)
        if self._phase not in ("closing", "closed"):
            del self._handlers[handler.name]
            has_run = handler._started or (self._phase == "starting" and handler._error is not None)
            if self._close_when_idle and has_run and not self._handlers:
                self._begin_close()

    def _fail(self, error: Exception) -> None:
        """Close, and have `run` raise the error."""
        if error not in self._errors:
            self._errors.append(error)
        self._begin_close()

    def _begin_close(self, timeout: float | None = None) -> None:
        """Stop every handler. A second call can only shorten the time that they get."""
        if self.is_closed:
            return
        timeout = self._close_timeout if timeout is None else timeout
        self._enter("closing")
        self._closing.set(0)
        self._overdue.set(timeout)
        for handler in list(self._handlers.values()):
            handler._stop(timeout)

    async def _finish(self) -> None:
        """The last phase: close the backends, and say whether time ran out."""
        try:
            with anyio.CancelScope(shield=True), self._overdue.scope(CLEAN_UP_GRACE) as scope:
                async with task_group() as tasks:
                    self._take_shares()
                    tasks.start_soon(self._close_backend, self._store)
                    for share in self._shares.values():
                        tasks.start_soon(self._close_backend, share)
            if scope.cancelled_caught:
                self._unfinished.append("a backend did not close")
            if self._unfinished:
                self._timeout_error = CloseTimeoutError(
                    f"router {self.name!r} ran out of time to close: "
                    f"{'; '.join(self._unfinished)}. Unacked messages will come back. If the work "
                    "needs longer, raise close_timeout"
                )
        finally:
            self._sink.flush()
            self._enter("closed")
            if self._has_run:
                self._context.log.info("router closed")

    async def _close_backend(self, share: Share | StoreLink) -> None:
        try:
            await share.aclose()
        except Exception as error:
            self._errors.append(error)

    def _enter(self, phase: _Phase) -> None:
        self._phase = phase
        self._changed.notify()

    def _require_open(self, action: str) -> None:
        if self._phase in ("closing", "closed"):
            raise LifecycleError(
                f"cannot {action}: router {self.name!r} is {self._phase}; make a new Router"
            )

    def _publisher_for(
        self, name: str, given: Publisher | None, publish_to: str | None
    ) -> Publisher | None:
        if given is _NO_PUBLISHER:
            return None
        if given is not None:
            check_backend("publisher", given, "publish")
        publisher = self._publisher if given is None else given
        if publish_to is not None and check_name("publish_to", publish_to) and publisher is None:
            raise ArgumentError(
                f"handler {name!r} has publish_to but nothing to publish with: "
                "pass publisher=, or give the Router a pubsub"
            )
        return publisher

    def _store_for(self, subscriber: object) -> StoreLink:
        default = getattr(subscriber, "store", subscriber)
        return self._store or link_store("Router", default=default)

    def _find_store(self) -> tuple[Store | None, bool]:
        """The store for its reports, and whether that was named or is being read from anyway."""
        subscribers = [handler._context.subscriber for handler in self._handlers.values()]
        if not (link := next(filter(None, map(self._store_for, subscribers)), None)):
            return None, False
        is_read = any(getattr(each, "store", each) is link.get() for each in subscribers)
        return link.get(), self._was_given_store or is_read

    def _check_event_names(self, new: Handler) -> None:
        """Two classes of one name on a topic would each be given the other's events."""
        if not any(events for _, events in _events_of(new)):
            return
        by_topic: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for handler in (*self._handlers.values(), new):
            for topic, events in _events_of(handler):
                add_events(by_topic[topic], *events.values())

    def _own(self, backend: Publisher | Subscriber | None) -> None:
        if backend is not None and self._close_pubsubs:
            self._backends[id(backend)] = backend
            if self._phase != "new" and id(backend) not in self._shares:
                self._shares[id(backend)] = Share(backend)

    def _take_shares(self) -> None:
        for backend in self._backends.values():
            self._own(backend)


async def _report_failure(handler: Handler) -> None:
    context = handler._context
    assert context.on_failure is not None
    assert handler._error is not None
    try:
        if inspect.isawaitable(result := context.on_failure(handler, handler._error)):
            await result
    except Exception as error:
        context.log.error("on_failure failed", error)


def _publishes(backend: object) -> bool:
    return hasattr(backend, "publish")


def _events_of(handler: Handler) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for function in functions_in(handler._function):
        yield handler._context.topic, function.events
        if handler._context.publish_to is not None:
            yield handler._context.publish_to, events_in(function.returns())
