"""A bot that counts words, slowly. Chats overlap, each keeps its order, and none holds up another.

python examples/telegram_bot.py                         # against a fake, with scripted users
TELEGRAM_TOKEN=123:abc python examples/telegram_bot.py  # against Telegram

Updates are stored in the SQLite file word-counter.db. Set SPOOL_URL to a Redis or Postgres URL to
run replicas on several machines.
"""

import os
from tempfile import TemporaryDirectory

import anyio
import msgspec

from headrace import Message, Router
from headrace.middlewares import PoisonQueue
from headrace.plugins import SignalsHandler
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, reply
from headrace.pubsub.telegram.testing import FakeTelegram


class Said(msgspec.Struct):
    text: str = ""


class Update(msgspec.Struct):
    """Only the fields that this bot reads."""

    message: Said


async def count(update: Update, message: Message) -> list[Message]:
    text = update.message.text
    if not text or text == "/start":
        return reply(message, "Send me some text, and I will count its words.")
    words = len(text.split())
    await anyio.sleep(min(0.05 * words, 2))
    return reply(message, f"{words} word(s) in: {text}")


def word_counter(token: str, api_url: str, spool_url: str) -> Router:
    updates = TelegramSubscriber(token, spool=spool_url, api_url=api_url)
    router, spool = Router("word-counter", updates), updates.store
    router.add_plugin(SignalsHandler())
    # An update that has failed for about five minutes is set aside, and its chat goes on.
    router.add_middleware(PoisonQueue("word-counter.poison", max_attempts=20, publisher=spool))
    api = TelegramPublisher(token, store=spool, api_url=api_url)
    router.add_handler("count", count, topic="message", publisher=api, concurrency=50)
    return router


async def rehearse() -> None:
    with FakeTelegram(flood_control=True) as telegram, TemporaryDirectory() as folder:
        settings = telegram.token, telegram.url, f"sqlite:///{folder}/spool.db"
        async with word_counter(*settings):
            for number in range(1, 151):
                telegram.say(1, f"forwarded message #{number}.")
            telegram.say(2, "my_file*.txt")
            print(f"chat 2 < {await telegram.wait_for(2)}")
            await telegram.wait_for(1)
        answered = len(telegram.texts(1))
        print(f"Stopped with {150 - answered} of chat 1's 150 messages waiting in the spool.")
        async with word_counter(*settings):
            await telegram.wait_for(1, f"#{answered + 1}.")
        for text in telegram.texts(1):
            print(f"chat 1 < {text}")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        spool_url = os.environ.get("SPOOL_URL", "sqlite:///word-counter.db")
        anyio.run(word_counter(token, api_url, spool_url).run)
    else:
        anyio.run(rehearse)
