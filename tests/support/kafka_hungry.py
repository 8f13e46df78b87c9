"""A handler whose memory is measured: `python -m tests.support.kafka_hungry URL TOPIC GROUP MODE`.

If the mode is `broken`, so is the key of that name. It stops when nothing else is left, and prints
how many messages it has handled and its peak memory in MiB.
"""

import asyncio
import sys
from pathlib import Path

from headrace import Backoff, Message, Router
from headrace.pubsub import from_url


async def main(url: str, topic: str, group: str, mode: str) -> int:
    router, last = Router("r", bus := from_url(url)), -1

    @router.handler("h", topic=topic, group=group, redelivery=Backoff(2, 2))
    async def work(number: int, message: Message) -> None:
        nonlocal last
        if message.key == "broken":
            assert mode != "broken"
            assert number > last
            last = number

    async with router, asyncio.timeout(300):
        while True:
            await asyncio.sleep(0.5)
            backlog = await bus.backlog(topic, group)
            if backlog.waiting + backlog.pending <= (backlog.set_aside if mode == "broken" else 0):
                return router.handlers["h"].stats().acked


if __name__ == "__main__":
    handled = asyncio.run(main(*sys.argv[1:]))
    status = Path("/proc/self/status").read_text()
    print(handled, int(status.partition("VmHWM:")[2].split()[0]) // 1024)
