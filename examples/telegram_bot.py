"""A bot that counts words, slowly. Chats overlap, and each keeps its order.

python examples/telegram_bot.py                         # against a fake, with scripted users
TELEGRAM_TOKEN=123:abc python examples/telegram_bot.py  # against Telegram
"""

import os

import anyio
import msgspec

from headrace import Message, Router
from headrace.plugins import SignalsHandler
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, chat_and_user, reply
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


def word_counter(token: str, api_url: str) -> Router:
    router = Router("word-counter", TelegramSubscriber(token, api_url=api_url))
    router.add_plugin(SignalsHandler())
    router.add_handler(
        "count",
        count,
        topic="message",
        publisher=TelegramPublisher(token, api_url=api_url),
        concurrency=50,
        order_by=chat_and_user,
    )
    return router


async def rehearse() -> None:
    with FakeTelegram(flood_control=True) as telegram:
        async with word_counter(telegram.token, telegram.url):
            telegram.say(1, "this one takes the bot a good while to count")
            telegram.say(1, "my_file*.txt")
            telegram.say(2, "/start")
            for chat, fragment in [(2, "Send me"), (1, "a good while"), (1, "my_file")]:
                print(f"chat {chat} < {await telegram.wait_for(chat, fragment)}")
        print(f"{telegram.unconfirmed} updates are left unconfirmed.")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        anyio.run(word_counter(token, api_url).run)
    else:
        anyio.run(rehearse)
