"""A python-telegram-bot application as a handler. Needs that library and the `telegram` extra."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from telegram import Update
from telegram import error as errors
from telegram.ext import Application, BaseRateLimiter, ExtBot

from headrace import ArgumentError, ArgumentTypeError, Message, Reject
from headrace.lowlevel import printable
from headrace.pubsub.telegram._albums import with_album
from headrace.pubsub.telegram._feeding import (
    CONCURRENCY,
    act_on,
    handlers_publisher,
    paced,
    without_token,
)
from headrace.pubsub.telegram._publisher import TelegramPublisher, report_refusal
from headrace.pubsub.telegram._refusals import Verdict, verdict_on

__all__ = ["feed"]

_Application = Application[Any, Any, Any, Any, Any, Any]


def feed(application: _Application, *, albums: bool = True) -> Callable[[Message], Awaitable[None]]:
    """A handler function that gives each update to the application, in place of `run_polling`.

    The application starts, with `post_init`, before the first update, and stops after the last.
    Meanwhile its bot's calls keep to Telegram's limits, in place of any rate limiter of its own. If
    the handler's `publisher` is a `TelegramPublisher`, they count toward its limits, and reach its
    `on_blocked`.

    An update is acked when its handlers have ended, also those with `block=False`, and persistence
    has been updated. A handler's error goes to the error handlers, and then makes the update come
    back, unless it is Telegram's word that a call had nobody to reach or nothing to do.

    Args:
        application: As its builder made it, and not yet running.
        albums: Wait for the parts of an album, and feed them side by side. Otherwise each part is
            fed when the one before has been handled.
    """
    if not isinstance(application, Application) or not isinstance(application.bot, ExtBot):
        raise ArgumentTypeError(
            "feed takes what Application.builder().token(token).build() returns, with an ExtBot, "
            f"not this {type(application).__name__}"
        )
    return _Feed(application, albums)


@dataclass
class _Call:
    """What an update's handlers have raised and started."""

    update: Update
    errors: list[Exception] = field(default_factory=list)
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)


_running: ContextVar[_Call] = ContextVar("headrace.telegram.ptb")


class _Feed:
    """The router keeps it entered while any handler uses it."""

    def __init__(self, application: _Application, albums: bool) -> None:
        self.handler_defaults = {"concurrency": CONCURRENCY}
        self._application = application
        self._albums = albums
        self._unsaved: Exception | None = None  # the last error of its persistence

    async def __aenter__(self) -> None:
        application, bot = self._application, self._application.bot
        if application.running or isinstance(bot.rate_limiter, _Pacing):
            raise ArgumentError("this Application is running: give one feed to all its handlers")

        async def run(hook: Callable[[_Application], Awaitable[None]] | None) -> None:
            if hook is not None:
                await hook(application)

        async with AsyncExitStack() as stack:
            stack.enter_context(without_token(bot.token))
            stack.enter_context(_masking_log("httpx"))
            pacing = _Pacing(await stack.enter_async_context(handlers_publisher(bot.token)))
            stack.enter_context(_overriding(bot, rate_limiter=pacing))
            stack.enter_context(
                _overriding(
                    application,
                    create_task=partial(_create_task, application.create_task),
                    process_error=partial(self._process_error, application.process_error),
                )
            )
            stack.push_async_callback(bot.shutdown)  # in case it fails to initialize
            await application.initialize()
            stack.push_async_callback(run, application.post_shutdown)
            stack.push_async_callback(application.shutdown)
            await run(application.post_init)
            await application.start()
            stack.push_async_callback(run, application.post_stop)
            stack.push_async_callback(application.stop)
            self._exits = stack.pop_all()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exits.aclose()

    async def __call__(self, message: Message) -> None:
        await (with_album(message, self._handle) if self._albums else self._handle(message))

    async def _handle(self, message: Message) -> None:
        application, call, unsaved = self._application, _Call(self._read(message)), self._unsaved
        outer = _running.set(call)
        with without_token(application.bot.token):
            try:
                await application.process_update(call.update)
                for task in call.tasks:  # The list grows if a task starts another.
                    await asyncio.wait([task])
            finally:
                _running.reset(outer)
                for task in call.tasks:
                    task.cancel()
            for error in call.errors:
                act_on(error, _verdict_on(error))
            await application.update_persistence()
            # Any write may have held this update's data, whichever call began it.
            if self._unsaved is not None and self._unsaved is not unsaved:
                raise self._unsaved

    def _read(self, message: Message) -> Update:
        bot = self._application.bot
        try:
            update = Update.de_json(message.json(), bot)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            kind = type(error).__name__  # Its text may quote what the user wrote.
            raise Reject(f"python-telegram-bot cannot read the update ({kind})") from None
        bot.insert_callback_data(update)
        return update

    async def _process_error(
        self,
        process: Callable[..., Awaitable[bool]],
        update: object,
        error: Exception,
        job: object = None,
        coroutine: object = None,
    ) -> bool:
        """Note the error, which the library swallows. True keeps later groups from running."""
        call = _running.get(None)
        if is_ours := call is not None and update is call.update:
            call.errors.append(error)
        elif update is None and job is None and coroutine is None:
            self._unsaved = error
        if is_ours and not self._application.error_handlers:
            return True  # The router logs it.
        return await process(update, error, job, coroutine) or is_ours


def _create_task(
    create: Callable[..., asyncio.Task[Any]],
    coroutine: Coroutine[Any, Any, Any],
    update: object = None,
    **options: Any,
) -> asyncio.Task[Any]:
    task = create(coroutine, update, **options)
    if (call := _running.get(None)) is not None and update is call.update:
        call.tasks.append(task)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # as retrieved
    return task


def _verdict_on(error: Exception) -> Verdict | None:
    if isinstance(error, errors.ChatMigrated):
        return "pointless"
    if isinstance(error, errors.BadRequest | errors.Forbidden) and error.__cause__ is None:
        return verdict_on(400 if isinstance(error, errors.BadRequest) else 403, error.message)
    return None


@contextmanager
def _overriding(instance: object, **members: object) -> Iterator[None]:
    """Override public members of an object that is built already, and has only slots."""
    original = type(instance)
    members = {name: staticmethod(m) if callable(m) else m for name, m in members.items()}
    instance.__class__ = type(original.__name__, (original,), members | {"__slots__": ()})
    try:
        yield
    finally:
        instance.__class__ = original


@contextmanager
def _masking_log(name: str) -> Iterator[None]:
    """httpx logs each of the bot's URLs, and the token is in them."""

    def mask(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage()), None
        return True

    logging.getLogger(name).addFilter(mask)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(mask)


class _Pacing(BaseRateLimiter[Any]):
    def __init__(self, publisher: TelegramPublisher) -> None:
        self._publisher = publisher

    async def initialize(self) -> None:
        pass

    async def shutdown(self) -> None:
        pass

    async def process_request(
        self,
        callback: Callable[..., Coroutine[Any, Any, Any]],
        args: Any,
        kwargs: dict[str, Any],
        endpoint: str,
        data: dict[str, Any],
        rate_limit_args: Any,
    ) -> Any:
        try:
            return await paced(self._publisher, endpoint, data, partial(callback, *args, **kwargs))
        except errors.Forbidden as error:
            await report_refusal(self._publisher, data, error.message)
            raise
