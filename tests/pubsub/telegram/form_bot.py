"""An aiogram bot that fills in a form, and notes each button that is pressed in a file."""

import asyncio
import os
from pathlib import Path

from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.filters import CommandStart
from aiogram.fsm.state import State, StatesGroup
from aiogram.fsm.storage.redis import RedisStorage

from headrace import Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber
from headrace.pubsub.telegram.aiogram import feed

LEASE = 6.0


class Form(StatesGroup):
    name = State()
    age = State()
    city = State()


def dispatcher_on(redis_url, folder):
    dispatcher = Dispatcher(storage=RedisStorage.from_url(redis_url))
    record = os.open(folder / "pressed", os.O_WRONLY | os.O_APPEND)

    @dispatcher.message(CommandStart())
    async def start(_message, state):
        await state.set_state(Form.name)

    @dispatcher.message(Form.name)
    async def name(message, state):
        await state.update_data(name=message.text)
        await state.set_state(Form.age)

    @dispatcher.message(Form.age)
    async def age(message, state):
        await state.update_data(age=message.text)
        await state.set_state(Form.city)

    @dispatcher.message(Form.city)
    async def city(message, state):
        await message.answer("{name}, {age}, ".format_map(await state.get_data()) + message.text)
        await state.clear()

    @dispatcher.message()
    async def lost(message):
        await message.answer(f"out of turn: {message.text}")

    @dispatcher.callback_query()
    async def pressed(query):
        chat, number = query.message.chat.id, int(query.data)
        await asyncio.sleep(0.01 * ((chat + number) % 4))
        os.write(record, b"%d %d %d\n" % (chat, number, os.getpid()))
        while (folder / f"hang-{os.getpid()}").exists():
            await asyncio.sleep(0.05)

    return dispatcher


def run(token: str, api_url: str, redis_url: str, folder: Path) -> None:
    dispatcher = dispatcher_on(redis_url, folder)
    bot = Bot(token, AiohttpSession(api=TelegramAPIServer.from_base(api_url)))
    spool = from_url(redis_url, lease=LEASE)
    router = Router("form", TelegramSubscriber(token, spool=spool, api_url=api_url))
    router.add_plugin(SignalsHandler())
    api = TelegramPublisher(token, api_url=api_url, chat_limit=None, overall_limit=None)
    router.add_handler("bot", feed(dispatcher, bot), topic="*", publisher=api, concurrency=8)

    async def main():
        running = asyncio.create_task(router.run())
        await router.wait_running()
        (folder / f"running-{os.getpid()}").touch()
        await running

    asyncio.run(main())
