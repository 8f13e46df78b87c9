"""Runs the bot: against Telegram if there is a token, and otherwise against a fake."""

import os

import anyio

from headrace.pubsub import from_url
from headrace.pubsub.telegram.testing import FakeTelegram

from .bot import Settings, assistant
from .provider import Provider


async def rehearse() -> None:
    with FakeTelegram(flood_control=True) as telegram:
        settings = Settings(telegram.token, telegram.url, quiet_seconds=0.5, poll_seconds=0.5)
        async with assistant(settings, from_url("memory://"), Provider()):
            for text in ("Hello.", "What turns", "a mill?", "/batch every mill in Kent"):
                telegram.say(1, text)
            telegram.upload(1, b"Water turns the wheel.", kind="voice")
            for ending in ("a mill?", "Kent", "the wheel"):
                await telegram.wait_for(1, ending)
        for text in telegram.texts(1):
            print(f"< {text}")


if token := os.environ.get("TELEGRAM_TOKEN"):
    bus = from_url(os.environ.get("HEADRACE_URL", "sqlite:///bot.db"))
    anyio.run(assistant(Settings(token), bus, Provider()).run)
else:
    anyio.run(rehearse)
