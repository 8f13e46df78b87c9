"""A stand-in for Telegram's Bot API server, on loopback, for examples, tests and benchmarks.

    with FakeTelegram() as telegram:
        updates = TelegramSubscriber(telegram.token, spool="memory://", api_url=telegram.url)
        ...
        telegram.say(7, "hello")              # user 7 writes to the bot
        print(await telegram.wait_for(7, "hello"))   # the bot's answer, once it has that text

It follows the open-source Bot API server in how `getUpdates` confirms, throttles and conflicts,
how a webhook is retried, and what is refused.
"""

from headrace.pubsub.telegram.testing._bot import Call, FakeTelegram

__all__ = ["Call", "FakeTelegram"]
