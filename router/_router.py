"""The router: what users build their services from."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from types import EllipsisType, MappingProxyType, TracebackType
from typing import Any, Self, TypeVar, Unpack, cast

from headrace._arguments import check_backend, check_instances, check_name, check_seconds
from headrace._backoff import Backoff
from headrace._context import HandlerContext, HandlerInfo, Middleware
from headrace._errors import ArgumentError, ArgumentTypeError, LifecycleError
from headrace._function import Function
from headrace._handler import Handler
from headrace._lifecycle import Lifecycle
from headrace._log import Logger, SparingLog, default_logger
from headrace._observer import Observer
from headrace._options import Options, ReadingOptions, source_for
from headrace._source import DEFAULT_REDELIVERY, OrderBy
from headrace._tasks import raise_all, supervised
from headrace.backend import Publisher, Start, Subscriber

F = TypeVar("F", bound=Callable[..., Any])


class Router:
    """Wires subscribers to functions, acks for them, and publishes what they return.

    Args:
        name: Begins each handler's default group, so keep it the same across restarts.
        pubsub: The backend of every handler that names no other.
        close_timeout: How long a close waits for running calls.
        close_when_idle: Close when the last handler has stopped.
        close_pubsubs: Close every publisher and subscriber at the end of a close.
        logger: A structlog logger to use in place of the default one.
    """

    def __init__(
        self,
        name: str,
        pubsub: Subscriber | Publisher | None = None,
        *,
        close_timeout: float = 30.0,
        close_when_idle: bool = True,
        close_pubsubs: bool = True,
        logger: Logger | None = None,
    ) -> None:
        self._name = check_name("the router's name", name)
        if pubsub is not None:
            check_backend("pubsub", pubsub, "publish" if _publishes(pubsub) else "subscribe")
        if logger is not None and not hasattr(logger, "bind"):
            raise ArgumentTypeError("logger must be a structlog logger: see structlog.wrap_logger")
        self._pubsub = pubsub
        self._publisher = cast(Publisher, pubsub) if _publishes(pubsub) else None
        self._close_timeout = check_seconds("close_timeout", close_timeout, allow_zero=True)
        self._close_pubsubs = close_pubsubs
        self._logger = default_logger() if logger is None else logger
        self._observers: list[Observer] = []
        self._log = SparingLog(self._logger, router=name)
        self._life = Lifecycle(
            name, self._log, close_timeout=close_timeout, close_when_idle=close_when_idle
        )
        self._own(pubsub)

    @property
    def name(self) -> str:
        """The name that it was given."""
        return self._name

    @property
    def handlers(self) -> Mapping[str, Handler]:
        """A snapshot of the handlers, by name. One that stopped before the close is not in it."""
        return MappingProxyType(dict(self._life.handlers))

    @property
    def is_running(self) -> bool:
        """Whether it has started, and no close has begun."""
        return self._life.phase == "running"

    @property
    def is_closed(self) -> bool:
        """Whether a close has ended."""
        return self._life.phase == "closed"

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
                exactly once. Only from Redis to the same Redis.
        """
        if publisher is not None:
            check_backend("publisher", publisher, "publish")
        else:
            publisher = self._publisher
        if publish_to is not None:
            check_name("publish_to", publish_to)
            if publisher is None:
                raise ArgumentError(
                    f"handler {name!r} has publish_to but nothing to publish with: "
                    "pass publisher=, or give the Router a pubsub"
                )
        return self._add(
            name,
            func,
            topic,
            publisher,
            publish_to,
            atomic,
            subscriber=subscriber,
            group=group,
            start=start,
            concurrency=concurrency,
            order_by=order_by,
            prefetch=prefetch,
            redelivery=redelivery,
            middlewares=middlewares,
        )

    def add_no_publisher_handler(
        self, name: str, func: Callable[..., Any], *, topic: str, **options: Unpack[ReadingOptions]
    ) -> Handler:
        """As `add_handler`, for a function that must return nothing."""
        if unknown := options.keys() - ReadingOptions.__optional_keys__:
            raise ArgumentTypeError(
                f"add_no_publisher_handler takes no {min(unknown)}=: see add_handler"
            )
        return self._add(name, func, topic, None, None, False, **options)

    def handler(self, name: str, *, topic: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """`add_handler` as a decorator, which gives the function back unchanged."""

        def register(func: F) -> F:
            self.add_handler(name, func, topic=topic, **options)
            return func

        return register

    def add_middleware(self, *middlewares: Middleware) -> None:
        """Wrap every handler that starts from now on. The first added is outermost."""
        check_instances("middleware", middlewares)
        self._life.require_open("add middleware")
        self._life.middlewares += middlewares

    def add_plugin(self, *plugins: Callable[[Router], object]) -> None:
        """Have each plugin called with the router at start, in order, before any subscription.

        One may return an awaitable, or an async context manager that is left after the drain.
        """
        check_instances("plugin", plugins)
        if self._life.phase not in ("new", "starting"):
            raise LifecycleError(f"router {self.name!r} has started: add plugins before run()")
        self._life.plugins += (partial(plugin, self) for plugin in plugins)

    def observe(self, observer: Observer) -> None:
        """Tell `observer` of every publish, settlement and change of state from now on."""
        if not isinstance(observer, Observer):
            raise ArgumentTypeError("observer must be an instance of a subclass of Observer")
        self._observers.append(observer)
        for handler in self._life.handlers.values():
            handler._connect_observers()

    async def run(self) -> None:
        """Run until closed. If it is cancelled, so are the calls; finished work is committed."""
        async with self._running():
            await self._life.changed.until(lambda: self.is_closed)

    async def __aenter__(self) -> Self:
        """Run during the block. If the router fails, the block is cancelled and that is raised."""
        self._block: AbstractAsyncContextManager[None] = self._running()
        await self._block.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._block.__aexit__(kind, error, traceback)

    async def wait_running(self) -> None:
        """Wait until every handler is subscribed. Raises if the router closes before that."""
        life = self._life
        await life.changed.until(lambda: life.has_run or self.is_closed)
        if not life.has_run:
            cause = life.errors[0] if life.errors else None
            raise LifecycleError(f"router {self.name!r} closed before it was running") from cause

    async def run_handlers(self) -> None:
        """Start the handlers added since the last start, and return once they are running.

        If one cannot subscribe, its error is raised and the new ones are removed; the rest run on.
        """
        self._life.require_open("start handlers")
        if self._life.phase == "new":
            raise LifecycleError(f"router {self.name!r} is not running: run() starts its handlers")
        if not self._life.has_run:
            if self._life.encloses_caller:
                return  # A plugin is asking, and the start that it holds up will do the job.
            await self.wait_running()
        await self._life.start_handlers()

    async def close(self, *, timeout: float | None = None) -> None:
        """Drain every handler, leave the plugins and close the backends.

        From inside a handler or a plugin, it only asks for the close and returns.

        Args:
            timeout: In place of `close_timeout`. It can shorten a close that has already begun.

        Raises:
            CloseTimeoutError: Calls had to be cancelled, or their results could not be stored.
        """
        if timeout is not None:
            check_seconds("timeout", timeout, allow_zero=True)
        life = self._life
        never_ran = life.phase == "new"
        life.begin_close(timeout)
        if never_ran:
            await life.finish()
            raise_all(life.errors)
        if life.encloses_caller:
            return
        await life.changed.until(lambda: self.is_closed)
        if life.timeout_error is not None:
            raise life.timeout_error

    def __repr__(self) -> str:
        return f"<Router {self.name!r}, {self._life.phase}>"

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        life = self._life
        life.require_open("run")
        if life.phase != "new":
            raise LifecycleError(f"router {self.name!r} is already running: run it only once")
        life.phase = "starting"
        async with supervised(life.serve, stop=life.begin_close, force=lambda: life.begin_close(0)):
            await life.changed.until(lambda: life.has_run or (self.is_closed and not life.errors))
            yield

    def _add(
        self,
        name: str,
        func: Callable[..., Any],
        topic: str,
        publisher: Publisher | None,
        publish_to: str | None,
        atomic: bool,
        **options: Unpack[ReadingOptions],
    ) -> Handler:
        life = self._life
        life.require_open("add a handler")
        if check_name("a handler's name", name) in life.handlers:
            raise ArgumentError(
                f"router {self.name!r} already has a handler named {name!r}: choose another "
                "name, or stop that one and await its wait_stopped()"
            )
        default_group = f"{self.name}.{name}"
        source = source_for(func, topic, options, pubsub=self._pubsub, default_group=default_group)
        context = HandlerContext(
            info=HandlerInfo(
                name=name,
                group=source.group,
                subscriber_name=type(source.subscriber).__name__,
                publisher_name=None if publisher is None else type(publisher).__name__,
                subscribe_topic=topic,
                publish_topic=publish_to,
                publisher=publisher,
            ),
            identity=source.group or default_group,
            concurrency=source.concurrency,
            atomic=atomic,
            router_publisher=self._publisher,
            log=SparingLog(self._logger, router=self.name, handler=name, topic=topic),
        )
        handler = Handler(
            Function(func),
            source,
            context,
            observers=self._observers,
            close_timeout=self._close_timeout,
            on_end=life.handler_ended,
        )
        middlewares = options.get("middlewares", ())
        if not isinstance(middlewares, Iterable):
            raise ArgumentTypeError("middlewares must be a list: put the middleware in brackets")
        handler.add_middleware(*middlewares)
        life.handlers[name] = handler
        self._own(source.subscriber)
        self._own(publisher)
        return handler

    def _own(self, backend: Publisher | Subscriber | None) -> None:
        if backend is not None and self._close_pubsubs:
            self._life.backends[id(backend)] = backend


def _publishes(backend: object) -> bool:
    return hasattr(backend, "publish")
