"""The same bot, written several ways. Each imports its own library.

With `talk`, a bot answers every update with its text, and takes an hour over one that says "slow"
and a third of a second over one that says "forwarded". Without, it reads the text and does nothing.
"""

import asyncio
from dataclasses import dataclass
from urllib.parse import urlsplit

TOPIC, GROUP, SLOW, FORWARDED = "telegram.message", "bench", "slow", "forwarded"
SPOOL = "headrace.telegram.v1:4242"

_SECONDS = {SLOW: 3600, FORWARDED: 1 / 3}


@dataclass(frozen=True)
class Setting:
    token: str
    api_url: str
    redis_url: str | None = None
    talk: bool = False
    spool_url: str | None = None


async def headrace(setting: Setting) -> None:
    """With Redis, the relay and its worker share this one process, as aiogram has only one."""
    from headrace import Message, Router
    from headrace.pubsub import from_url
    from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, by_kind, reply

    # The whole update is decoded, as aiogram decodes it, though into dicts rather than models.
    async def work(update: dict, message: Message) -> list[Message] | None:
        if (text := update["message"]["text"]) in _SECONDS:
            await asyncio.sleep(_SECONDS[text])
        return reply(message, text) if setting.talk else None

    token, api_url = setting.token, setting.api_url
    spool = from_url(setting.spool_url) if setting.spool_url else None
    router = Router("bench", TelegramSubscriber(token, spool=spool, api_url=api_url))
    # aiogram does not pace its replies either.
    api = TelegramPublisher(token, api_url=api_url, chat_limit=None, overall_limit=None)
    source = {"topic": "message"}
    if setting.redis_url is not None:
        bus = from_url(setting.redis_url)
        router.add_handler("relay", by_kind("telegram"), topic="*", publisher=bus)
        source = {"topic": TOPIC, "subscriber": bus, "group": GROUP}
    router.add_handler("work", work, publisher=api, concurrency=100, **source)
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
    await dispatcher.start_polling(bot, handle_as_tasks=as_tasks)


async def bare_loop(setting: Setting) -> None:
    """Confirms batches without reading them, to show how fast the fake can go."""
    from http.client import HTTPConnection

    connection, offset = HTTPConnection(urlsplit(setting.api_url).netloc), 0
    while True:
        connection.request("GET", f"/bot{setting.token}/getUpdates?timeout=10&offset={offset}")
        _, found, last = connection.getresponse().read().rpartition(b'"update_id":')
        if found:
            offset = int(last.partition(b",")[0]) + 1
