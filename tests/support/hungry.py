"""Handlers under loads that could fill a process. Each prints its peak memory in MiB."""

import asyncio
import sys
from contextlib import nullcontext
from pathlib import Path

from headrace import Backoff, Message, Router
from headrace.pubsub import from_url
from tests.support.waiting import drained, until


class SlowSink:
    merges_publishes = True

    async def publish(self, topic, *messages):
        await asyncio.sleep(0.05)

    async def aclose(self):
        pass


class Forgetful:
    """Delivers what is put in its queue, and keeps none of it."""

    def __init__(self):
        self.queue = asyncio.Queue()

    def subscribe(self, topic, **options):
        return nullcontext(self)

    async def fetch(self, limit):
        return [await self.queue.get()]

    async def aclose(self):
        pass


async def consume(url, topic, work, **options):
    # Redis answers nobody while it gathers a fetch of 600 MB, which is slow on a busy machine.
    router = Router("r", bus := from_url(url, timeout=60))
    router.add_handler("h", work, topic=topic, group="g", **options)
    async with router:
        await drained(bus, topic, "g", 120)


async def big_outputs(url, topic):
    async def inflate(payload: bytes):
        return payload * 900_000

    await consume(url, topic, inflate, publisher=SlowSink(), publish_to="out")


async def big_inputs(url, topic):
    async def ignore(payload: bytes):
        pass

    await consume(url, topic, ignore)


async def withdrawals(*_):
    async def fail(payload: bytes):
        raise ValueError

    router = Router("r", bus := Forgetful())
    handler = router.add_handler("h", fail, topic="in", redelivery=Backoff(3600, 3600))
    async with router:
        for _ in range(12):
            for message in (messages := [Message(b"x" * 100_000) for _ in range(500)]):
                bus.queue.put_nowait(message)
            await until(lambda: handler.stats().backing_off == 500)
            while messages:
                messages.pop().withdraw()


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) // 1024)
