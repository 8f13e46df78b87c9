"""Sends to a range of chats at a low priority, and writes down who has blocked the bot."""

import json
import sys
from pathlib import Path

import anyio

from headrace import Message
from headrace.pubsub.telegram import TelegramPublisher


async def broadcast(token, options, first, last):
    blocked = []
    async with TelegramPublisher(token, **json.loads(options), on_blocked=blocked.append) as api:
        news = [Message.of({"chat_id": n, "text": "news"}) for n in range(int(first), int(last))]
        await api.priority(-1).publish("sendMessage", *news)
    return blocked


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(anyio.run(broadcast, *sys.argv[2:])))
