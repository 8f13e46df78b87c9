"""An aiogram dispatcher as a handler. Needs aiogram 3 and the `telegram` extra."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from aiogram import Bot, Dispatcher, exceptions
from aiogram.client.session.middlewares.base import NextRequestMiddlewareType
from aiogram.methods import TelegramMethod
from aiogram.types import Update
from pydantic import ValidationError

from headrace import ArgumentError, ArgumentTypeError, Message, Reject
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

_CODES: dict[type, int] = {
    exceptions.TelegramBadRequest: 400,
    exceptions.TelegramForbiddenError: 403,
    exceptions.TelegramEntityTooLarge: 413,
}


def feed(
    dispatcher: Dispatcher, bot: Bot, *, albums: bool = True
) -> Callable[[Message], Awaitable[None]]:
    """A handler function that gives each update to aiogram, in place of `start_polling`.

    The dispatcher's start-up hooks run before the first update, and its shutdown hooks after the
    last, once for all its bots. Meanwhile the bot's calls keep to Telegram's limits and wait out a
    429. If the handler's `publisher` is a `TelegramPublisher`, they count toward its limits, and
    reach its `on_blocked`.

    An error that no aiogram error handler takes makes the update come back, unless it is
    Telegram's word that a call had nobody to reach or nothing to do.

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


class _Hooks:
    """A dispatcher's hooks, which run when its first feed starts and when its last one ends.

    Attributes:
        bots: Those that have a feed which is running, or has yet to start.
    """

    def __init__(self) -> None:
        self.bots: dict[Bot, None] = {}
        self._lock = anyio.Lock()
        self._running = 0

    @asynccontextmanager
    async def around(self, dispatcher: Dispatcher, bot: Bot) -> AsyncIterator[None]:
        def data() -> dict[str, Any]:
            given = {"dispatcher": dispatcher, "bots": tuple(self.bots)}
            return given | dispatcher.workflow_data | {"bot": bot}

        self.bots[bot] = None
        async with self._lock:
            if not self._running:
                await dispatcher.emit_startup(**data())
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            try:
                if not self._running:
                    async with self._lock:
                        await dispatcher.emit_shutdown(**data())
            finally:
                self.bots.pop(bot, None)


_hooks: WeakKeyDictionary[Dispatcher, _Hooks] = WeakKeyDictionary()


class _Feed:
    """The router keeps it entered while any handler uses it."""

    def __init__(self, dispatcher: Dispatcher, bot: Bot, albums: bool) -> None:
        self.handler_defaults = {"concurrency": CONCURRENCY}
        self._dispatcher = dispatcher
        self._bot = bot
        self._albums = albums
        self._hooks = _hooks.setdefault(dispatcher, _Hooks())
        self._hooks.bots[bot] = None

    async def __aenter__(self) -> None:
        bot, session = self._bot, self._bot.session
        if bot in self._fed_on_session():
            raise ArgumentError("this Bot is being fed already: give one feed to all its handlers")
        async with AsyncExitStack() as stack:
            stack.enter_context(without_token(bot.token))
            stack.push_async_callback(self._close_session)
            publisher = await stack.enter_async_context(handlers_publisher(bot.token))
            session.middleware.register(pacing := _Pacing(bot, publisher))
            stack.callback(session.middleware.unregister, pacing)
            await stack.enter_async_context(self._hooks.around(self._dispatcher, bot))
            self._exits = stack.pop_all()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exits.aclose()

    async def __call__(self, message: Message) -> None:
        await (with_album(message, self._handle) if self._albums else self._handle(message))

    def _fed_on_session(self) -> list[Bot]:
        return [each.bot for each in self._bot.session.middleware if isinstance(each, _Pacing)]

    async def _close_session(self) -> None:
        if not self._fed_on_session():
            await self._bot.session.close()

    def _read(self, message: Message) -> Update:
        try:
            return Update.model_validate(message.json(), context={"bot": self._bot})
        except ValidationError as error:
            first = error.errors()[0]  # The error's own text would quote what the user wrote.
            where = ".".join(map(str, first["loc"])) or "the payload"
        raise Reject(f"aiogram cannot read the update ({where}: {first['msg']}): upgrade aiogram")

    async def _handle(self, message: Message) -> None:
        bot, update = self._bot, self._read(message)
        with without_token(bot.token):
            try:
                bots = tuple(self._hooks.bots)
                result = await self._dispatcher.feed_update(bot, update, bots=bots)
                if isinstance(result, TelegramMethod):
                    await bot(result)
            except exceptions.TelegramAPIError as error:
                act_on(error, _verdict_on(error))


def _verdict_on(error: exceptions.TelegramAPIError) -> Verdict:
    if isinstance(error, exceptions.TelegramMigrateToChat):
        return "pointless"
    return verdict_on(_CODES.get(type(error), 0), error.message)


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
        name, params = method.__api_method__, vars(method)
        try:
            return await paced(self._publisher, name, params, lambda: make_request(bot, method))
        except exceptions.TelegramForbiddenError as error:
            await report_refusal(self._publisher, params, error.message)
            raise
