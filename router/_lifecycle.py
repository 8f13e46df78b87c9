"""A router's run: plugins in, handlers up, then the close in phases."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar, copy_context
from typing import Literal

import anyio

from headrace._context import Middleware
from headrace._errors import CloseTimeoutError, LifecycleError, describe
from headrace._handler import Handler
from headrace._log import SparingLog
from headrace._pipeline import CLEAN_UP_GRACE, PLUGIN_GRACE
from headrace._resources import Resources
from headrace._tasks import Bell, Deadline, raise_all, task_group
from headrace.backend import Publisher, Subscriber

Phase = Literal["new", "starting", "running", "closing", "closed"]

_enclosing: ContextVar[tuple["Lifecycle", ...]] = ContextVar("headrace.routers", default=())


class Lifecycle:
    """Owns a router's tasks, and takes it from one phase to the next.

    Attributes:
        errors: What made the run fail.
        timeout_error: Set if the close ran out of time.
    """

    def __init__(
        self, name: str, log: SparingLog, *, close_timeout: float, close_when_idle: bool
    ) -> None:
        self.name = name
        self.phase: Phase = "new"
        self.has_run = False
        self.changed = Bell()
        self.handlers: dict[str, Handler] = {}
        self.middlewares: list[Middleware] = []
        self.plugins: list[Callable[[], object]] = []
        self.backends: dict[int, Publisher | Subscriber] = {}
        self.errors: list[Exception] = []
        self.timeout_error: CloseTimeoutError | None = None
        self._log = log
        self._close_timeout = close_timeout
        self._close_when_idle = close_when_idle
        self._closing = Deadline()
        self._overdue = Deadline()
        self._unfinished: list[str] = []

    @property
    def encloses_caller(self) -> bool:
        """Whether the calling code runs in one of this router's handlers or plugins."""
        return self in _enclosing.get()

    def require_open(self, action: str) -> None:
        """Refuse `action` once a close has begun."""
        if self.phase in ("closing", "closed"):
            raise LifecycleError(
                f"cannot {action}: router {self.name!r} is {self.phase}; make a new Router"
            )

    async def serve(self) -> None:
        """Run until closed, and raise what went wrong."""
        _enclosing.set((*_enclosing.get(), self))
        try:
            with self._overdue.scope(PLUGIN_GRACE) as leaving:
                async with task_group() as self._tasks:
                    self._resources = Resources(self._tasks, self.fail)
                    await self._run_inside_plugins()
            if leaving.cancelled_caught:
                self._unfinished.append("a plugin or middleware did not finish its clean-up")
        finally:
            await self.finish()
        raise_all([*self.errors, *filter(None, [self.timeout_error])])

    async def start_handlers(self) -> None:
        """Subscribe every new handler, and only then let them fetch. All start, or none."""
        earlier = [handler for handler in self.handlers.values() if handler._launched]
        batch = [handler for handler in self.handlers.values() if not handler._launched]
        for handler in batch:
            handler._launch(self.middlewares)
            # In the router's context, so as to inherit nothing from whoever started it.
            self._context.run(self._tasks.start_soon, handler._run, self._resources)
        try:
            for handler in batch:
                await handler._wait_subscribed()
                if handler._error is not None:
                    raise handler._error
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

    def begin_close(self, timeout: float | None = None) -> None:
        """Stop every handler. A second call can only shorten the time that they get."""
        if self.phase == "closed":
            return
        timeout = self._close_timeout if timeout is None else timeout
        self._enter("closing")
        self._closing.set(0)
        self._overdue.set(timeout)
        for handler in list(self.handlers.values()):
            handler._stop(timeout)

    def fail(self, error: Exception) -> None:
        """Close, and have `run` raise the error."""
        if error not in self.errors:
            self.errors.append(error)
        self.begin_close()

    def handler_ended(self, handler: Handler) -> None:
        """Take note that a handler has stopped or failed."""
        unfinished = handler._unfinished()
        if handler._error is not None:
            self._log.error("handler failed", handler=handler.name, error=describe(handler._error))
            if handler._started:
                self.fail(handler._error)
        elif unfinished and self.phase == "closing":
            self._unfinished.append(unfinished)
        elif unfinished:
            self._log.error("handler stopped by force", handler=handler.name, reason=unfinished)
        if self.phase not in ("closing", "closed"):
            del self.handlers[handler.name]
            if self._close_when_idle and handler._started and not self.handlers:
                self.begin_close()

    async def finish(self) -> None:
        """The last phase: close the backends, and say whether time ran out."""
        try:
            with anyio.CancelScope(shield=True), self._overdue.scope(CLEAN_UP_GRACE) as scope:
                async with task_group() as tasks:
                    for backend in self.backends.values():
                        tasks.start_soon(self._close_backend, backend)
            if scope.cancelled_caught:
                self._unfinished.append("a backend did not close")
            if self._unfinished:
                self.timeout_error = CloseTimeoutError(
                    f"router {self.name!r} ran out of time to close: "
                    f"{'; '.join(self._unfinished)}. Unacked messages will come back. If the work "
                    "needs longer, raise close_timeout"
                )
        finally:
            self._enter("closed")
            if self.has_run:
                self._log.info("router closed")

    async def _run_inside_plugins(self) -> None:
        async with AsyncExitStack() as plugins:
            try:
                await self._start(plugins)
                await self.changed.until(lambda: self.phase == "closing")
            except Exception as error:
                self.fail(error)
            for handler in list(self.handlers.values()):
                await handler.wait_stopped()

    async def _start(self, entered: AsyncExitStack) -> None:
        with self._closing.scope():
            for plugin in self.plugins:  # A plugin may add others, which come in their turn.
                result = plugin()
                if inspect.isawaitable(result):
                    result = await result
                if isinstance(result, AbstractAsyncContextManager):
                    await entered.enter_async_context(self._resources.using([result]))
            self._context = copy_context()
            if self.phase == "starting":
                await self.start_handlers()
        if self.phase == "starting":
            self.has_run = True
            self._enter("running")
            self._log.info("router running", handlers=list(self.handlers))

    async def _close_backend(self, backend: Publisher | Subscriber) -> None:
        try:
            await backend.aclose()
        except Exception as error:
            self.errors.append(error)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.changed.ring()
