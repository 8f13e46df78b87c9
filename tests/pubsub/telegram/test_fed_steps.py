"""Steps in the handlers of aiogram and python-telegram-bot."""

import anyio
import pytest
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from telegram.ext import Application, MessageHandler, filters

from headrace import Backoff, step
from headrace.pubsub.telegram import aiogram, ptb
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(params=["aiogram", "ptb", "ptb, not blocking"])
def replica(request, telegram, bot, publisher, sqlite_url, logs):
    """Makes a router whose library calls `handle` with each message's text or caption."""

    def feed(handle):
        async def for_aiogram(message):
            await handle(message.text or message.caption)

        async def for_ptb(update, _context):
            await for_aiogram(update.message)

        if request.param == "aiogram":
            (dispatcher := Dispatcher()).message.register(for_aiogram)
            session = AiohttpSession(api=TelegramAPIServer.from_base(telegram.url))
            return aiogram.feed(dispatcher, Bot(telegram.token, session))
        builder = Application.builder().token(telegram.token).updater(None).read_timeout(60)
        application = builder.base_url(f"{telegram.url}/bot").build()
        application.add_handler(MessageHandler(filters.ALL, for_ptb, block=request.param == "ptb"))
        return ptb.feed(application)

    def make(handle):
        router, options = bot(spool=sqlite_url), {"redelivery": Backoff(0.05, 0.05)}
        router.add_handler("bot", feed(handle), topic="*", publisher=publisher(), **options)
        return router

    return make


async def test_another_replica_gets_the_step_of_each_update_and_each_part_of_an_album(
    telegram, replica
):
    billed, failed, answers = [], set(), []

    async def describe(text: str) -> tuple[str, int]:
        billed.append(text)
        await anyio.sleep(0.01)
        return text, len(text)

    async def broken(text):
        failed.add(await step("describe", describe, text))
        raise ConnectionError

    async def mended(text):
        answers.append(await step("describe", describe, text))

    telegram.say(1, "text")
    for caption in ("one", "two", "three"):
        telegram.upload(2, b"jpeg", kind="photo", caption=caption, media_group_id="album")
    async with replica(broken):
        await until(lambda: len(failed) == 4)
    async with replica(mended):
        await until(lambda: len(answers) == 4)
    assert sorted(answers) == [("one", 3), ("text", 4), ("three", 5), ("two", 3)]
    assert sorted(billed) == ["one", "text", "three", "two"]
