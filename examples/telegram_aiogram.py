"""An aiogram bot, moved over: its handlers stay, and `on_headrace` replaces `start_polling`.

python examples/telegram_aiogram.py                         # against a fake, with a scripted user
TELEGRAM_TOKEN=123:abc python examples/telegram_aiogram.py  # against Telegram
"""

import os
from contextlib import asynccontextmanager

import anyio
from aiogram import Bot, Dispatcher, F
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.filters import CommandStart
from aiogram.fsm.context import FSMContext
from aiogram.fsm.state import State, StatesGroup
from aiogram.methods import TelegramMethod
from aiogram.types import Message, Update

from headrace import Router
from headrace.plugins import SignalsHandler
from headrace.pubsub.telegram import TelegramSubscriber, chat_and_user
from headrace.pubsub.telegram.testing import FakeTelegram

# The bot as it was.

dispatcher = Dispatcher()


class Introduction(StatesGroup):
    name = State()


@dispatcher.message(CommandStart())
async def start(message: Message, state: FSMContext) -> None:
    await message.answer("What is your name?")
    await state.set_state(Introduction.name)


@dispatcher.message(Introduction.name, F.text)
async def greet(message: Message, state: FSMContext) -> None:
    await message.answer(f"Hello, {message.text}!")
    await state.clear()


# What is new.


def on_headrace(dispatcher: Dispatcher, token: str, api_url: str) -> Router:
    bot = Bot(token, AiohttpSession(api=TelegramAPIServer.from_base(api_url)))
    kinds = dispatcher.resolve_used_update_types()
    router = Router("greeter", TelegramSubscriber(token, api_url=api_url, allowed_updates=kinds))

    @router.handler("aiogram", topic="*", concurrency=100, order_by=chat_and_user)
    async def feed(update: Update) -> None:
        if isinstance(result := await dispatcher.feed_update(bot, update), TelegramMethod):
            await bot(result)

    @asynccontextmanager
    async def startup_and_shutdown(_: Router):
        async with bot:
            await dispatcher.emit_startup(bot=bot, dispatcher=dispatcher)
            yield
            await dispatcher.emit_shutdown(bot=bot, dispatcher=dispatcher)

    router.add_plugin(SignalsHandler(), startup_and_shutdown)
    return router


async def rehearse() -> None:
    with FakeTelegram() as telegram:
        # Both arrive in one batch. The name is understood only because it waits for its turn.
        telegram.say(1, "/start")
        telegram.say(1, "Ada")
        async with on_headrace(dispatcher, telegram.token, telegram.url):
            await telegram.wait_for(1, "Hello")
        for text in telegram.texts(1):
            print(f"chat 1 < {text}")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        anyio.run(on_headrace(dispatcher, token, api_url).run)
    else:
        anyio.run(rehearse)
