"""An aiogram bot, moved over: its handlers stay, and `on_headrace` replaces `start_polling`.

python examples/telegram_aiogram.py                         # against a fake, with a scripted user
TELEGRAM_TOKEN=123:abc python examples/telegram_aiogram.py  # against Telegram, with bot.db as spool
"""

import os
from tempfile import TemporaryDirectory

import anyio
from aiogram import Bot, Dispatcher, F
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.filters import CommandStart
from aiogram.fsm.context import FSMContext
from aiogram.fsm.state import State, StatesGroup
from aiogram.types import Message

from headrace import Router
from headrace.middlewares import PoisonQueue
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramSubscriber
from headrace.pubsub.telegram.aiogram import feed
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


def on_headrace(dispatcher: Dispatcher, token: str, api_url: str, spool_url: str) -> Router:
    bot = Bot(token, AiohttpSession(api=TelegramAPIServer.from_base(api_url)))
    spool, kinds = from_url(spool_url), dispatcher.resolve_used_update_types()
    updates = TelegramSubscriber(token, spool=spool, api_url=api_url, allowed_updates=kinds)
    router = Router("greeter", updates)
    router.add_plugin(SignalsHandler())
    # A chat waits behind its failing update, until that is moved here.
    router.add_middleware(PoisonQueue("greeter.poison", max_attempts=20, publisher=spool))
    router.add_handler("bot", feed(dispatcher, bot), topic="*")
    return router


async def rehearse() -> None:
    with FakeTelegram() as telegram, TemporaryDirectory() as folder:
        # Both arrive in one batch. The name is understood only because it waits for its turn.
        telegram.say(1, "/start")
        telegram.say(1, "Ada")
        spool_url = f"sqlite:///{folder}/bot.db"
        async with on_headrace(dispatcher, telegram.token, telegram.url, spool_url):
            await telegram.wait_for(1, "Hello")
        for text in telegram.texts(1):
            print(f"chat 1 < {text}")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        spool_url = os.environ.get("SPOOL_URL", "sqlite:///bot.db")
        anyio.run(on_headrace(dispatcher, token, api_url, spool_url).run)
    else:
        anyio.run(rehearse)
