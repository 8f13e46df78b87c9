"""The same bot, written two ways. Each imports its own library.

With `talk`, a bot answers every update with its text, and takes an hour over one that says "slow"
and a third of a second over one that says "forwarded". Without, it reads the text and does nothing.
"""

import asyncio
from dataclasses import dataclass

from benchmarks.contender import starting_line

SLOW, FORWARDED = "slow", "forwarded"
SPOOL = "headrace.telegram.v1:4242"

_SECONDS = {SLOW: 3600, FORWARDED: 1 / 3}


@dataclass(frozen=True)
class Setting:
    token: str
    api_url: str
    spool_url: str | None = None
    talk: bool = False


async def headrace(setting: Setting) -> None:
    from headrace import Message, Router
    from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, reply

    # The whole update is decoded, as aiogram decodes it, though into dicts rather than models.
    async def work(update: dict, message: Message) -> list[Message] | None:
        if (text := update["message"]["text"]) in _SECONDS:
            await asyncio.sleep(_SECONDS[text])
        return reply(message, text) if setting.talk else None

    token, api_url = setting.token, setting.api_url
    router = Router("bench", TelegramSubscriber(token, spool=setting.spool_url, api_url=api_url))
    # aiogram does not pace its replies either.
    api = TelegramPublisher(token, api_url=api_url, chat_limit=None, overall_limit=None)
    router.add_handler("work", work, topic="message", publisher=api, concurrency=100)
    starting_line()
    await router.run()


async def aiogram(setting: Setting, *, as_tasks: bool = True) -> None:
    """Its own polling, which confirms an update on fetching it and keeps no order."""
    from aiogram import Bot, Dispatcher
    from aiogram.client.session.aiohttp import AiohttpSession
    from aiogram.client.telegram import TelegramAPIServer
    from aiogram.types import Message

    dispatcher = Dispatcher(disable_fsm=True)

    @dispatcher.message()
    async def work(message: Message) -> None:
        if message.text in _SECONDS:
            await asyncio.sleep(_SECONDS[message.text])
        if setting.talk:
            await message.answer(message.text)

    bot = Bot(setting.token, AiohttpSession(api=TelegramAPIServer.from_base(setting.api_url)))
    starting_line()
    await dispatcher.start_polling(bot, handle_as_tasks=as_tasks)
