"""A worker process for tests to kill or freeze: `python -m tests.support.kafka_worker`.

It takes a URL, a topic, a group and a file, and appends the number of each message that it has
handled to the file. A message that has the metadata `hang` never finishes.
"""

import os
import sys

import anyio

from headrace import Message, Router
from headrace.pubsub import from_url


async def main(url: str, topic: str, group: str, path: str) -> None:
    router = Router("worker", from_url(url, session_timeout=2.0))
    journal = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @router.handler("work", topic=topic, group=group, concurrency=16)
    async def work(message: Message) -> None:
        await (anyio.sleep_forever() if "hang" in message.metadata else anyio.sleep(0.01))
        os.write(journal, message.payload + b"\n")

    async with router:
        await anyio.to_thread.run_sync(sys.stdin.read)  # until the test ends, however it does


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
