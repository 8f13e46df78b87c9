"""An aiogram dispatcher as a handler. Needs aiogram 3 and the `telegram` extra."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from http import HTTPStatus
from traceback import format_exception
from typing import Any

from aiogram import Bot, Dispatcher
from aiogram.client.session.middlewares.base import NextRequestMiddlewareType
from aiogram.exceptions import (
    TelegramBadRequest,
    TelegramEntityTooLarge,
    TelegramForbiddenError,
    TelegramMigrateToChat,
)
from aiogram.methods import TelegramMethod
from aiogram.types import Update
from pydantic import ValidationError

from headrace import ArgumentError, ArgumentTypeError, HeadraceError, Message, Reject
from headrace.lowlevel import delivery_of, describe, handler_context
from headrace.pubsub.telegram._albums import rest_of_album
from headrace.pubsub.telegram._publisher import TelegramPublisher, report_refusal, within_limits

__all__ = ["feed"]

_REFUSED_FOR_GOOD = (
    TelegramBadRequest,
    TelegramEntityTooLarge,
    TelegramForbiddenError,
    TelegramMigrateToChat,
)


def feed(
    dispatcher: Dispatcher, bot: Bot, *, albums: bool = True
) -> Callable[[Message], Awaitable[None]]:
    """A handler function that gives each update to aiogram, in place of `start_polling`.

    The dispatcher's start-up hooks run before the first update, and its shutdown hooks after the
    last. Meanwhile the bot's calls keep to Telegram's limits and wait out a 429. If the handler's
    `publisher` is a `TelegramPublisher`, they count toward its limits, and reach its `on_blocked`.

    An error that no aiogram error handler takes makes the update come back, unless it is
    Telegram's 400, 403 or 413, which is only logged.

    Args:
        dispatcher: The dispatcher, with its routers, middlewares and storage.
        bot: The bot that its handlers use. Its session is closed at the end.
        albums: Wait for the parts of an album, and feed them side by side, as album middlewares
            expect. Otherwise each part is fed when the one before has been handled.
    """
    if not isinstance(dispatcher, Dispatcher) or not isinstance(bot, Bot):
        raise ArgumentTypeError(
            "feed takes aiogram's Dispatcher and then its Bot, not "
            f"{type(dispatcher).__name__} and {type(bot).__name__}"
        )
    return _Feed(dispatcher, bot, albums)


class _Feed:
    """The router keeps it entered while any handler uses it."""

    def __init__(self, dispatcher: Dispatcher, bot: Bot, albums: bool) -> None:
        self.handler_defaults = {"concurrency": 100}
        self._dispatcher = dispatcher
        self._bot = bot
        self._albums = albums

    async def __aenter__(self) -> None:
        dispatcher, bot, session = self._dispatcher, self._bot, self._bot.session
        if any(isinstance(each, _Pacing) and each.bot == bot for each in session.middleware):
            raise ArgumentError("this Bot is being fed already: give one feed to all its handlers")
        data = {"dispatcher": dispatcher, "bots": (bot,), **dispatcher.workflow_data, "bot": bot}
        async with AsyncExitStack() as stack:
            stack.push_async_callback(session.close)
            given: Any = handler_context().info.publisher
            if not isinstance(publisher := inspect.unwrap(given), TelegramPublisher):
                # It only keeps the limits, and never connects.
                publisher = await stack.enter_async_context(TelegramPublisher(bot.token))
            session.middleware.register(pacing := _Pacing(bot, publisher))
            stack.callback(session.middleware.unregister, pacing)
            with _without_token(bot):
                await dispatcher.emit_startup(**data)
            stack.push_async_callback(dispatcher.emit_shutdown, **data)
            self._exits = stack.pop_all()

    async def __aexit__(self, *exc_info: object) -> None:
        with _without_token(self._bot):
            await self._exits.aclose()

    async def __call__(self, message: Message) -> None:
        delivery = delivery_of(message)
        if not (self._albums and delivery and (rest := await rest_of_album(delivery))):
            return await self._handle(message)
        parts = map(self._handle, [message, *rest])
        # One part's failure must not cancel the others halfway.
        for outcome in await asyncio.gather(*parts, return_exceptions=True):
            if outcome is not None:
                raise outcome
        delivery.includes = len(rest)
        return None

    def _read(self, message: Message) -> Update:
        try:
            return Update.model_validate(message.json(), context={"bot": self._bot})
        except ValidationError as error:
            first = error.errors()[0]  # The error's own text would quote what the user wrote.
            where = ".".join(map(str, first["loc"])) or "the payload"
        raise Reject(f"aiogram cannot read the update ({where}: {first['msg']}): upgrade aiogram")

    async def _handle(self, message: Message) -> None:
        bot, update = self._bot, self._read(message)
        try:
            with _without_token(bot):
                result = await self._dispatcher.feed_update(bot, update, bots=(bot,))
                if isinstance(result, TelegramMethod):
                    await bot(result)
        except _REFUSED_FOR_GOOD as error:
            log = handler_context().log
            write = log.warning if isinstance(error, TelegramForbiddenError) else log.error
            write(
                "Telegram refused a call, so the update is not handled further",
                update_id=update.update_id,
                method=error.method.__api_method__,
                error=describe(error),
            )


@contextmanager
def _without_token(bot: Bot) -> Iterator[None]:
    """aiohttp's errors quote their URL, which would put the token in logs and poison queues."""
    secret = bot.token.partition(":")[2]
    try:
        yield
    except Exception as error:
        if secret in "".join(format_exception(error)):
            error.__cause__ = error.__context__ = None
        if secret not in "".join(format_exception(error)):
            raise
        kind = Reject if isinstance(error, Reject) else HeadraceError
        stand_in = kind(describe(error).replace(secret, "<token>"))
        raise stand_in.with_traceback(error.__traceback__) from None


class _Pacing:
    """A middleware for the bot's requests."""

    def __init__(self, bot: Bot, publisher: TelegramPublisher) -> None:
        self.bot = bot
        self._publisher = publisher

    async def __call__(
        self, make_request: NextRequestMiddlewareType[Any], bot: Bot, method: TelegramMethod[Any]
    ) -> Any:
        if bot != self.bot:  # Bots may share a session.
            return await make_request(bot, method)
        loop, params = asyncio.get_running_loop(), vars(method)

        def request() -> Awaitable[Any]:
            """The limits are kept on another event loop than the bot's connections."""
            made = asyncio.run_coroutine_threadsafe(make_request(bot, method), loop)
            return asyncio.wrap_future(made)

        try:
            return await within_limits(self._publisher, method.__api_method__, params, request)
        except TelegramForbiddenError as error:
            await report_refusal(self._publisher, params, HTTPStatus.FORBIDDEN, error.message)
            raise
