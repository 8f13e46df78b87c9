"""One stage of the pipeline, as a process to kill or freeze."""

import random
import sys
import time
from pathlib import Path

import anyio
import msgspec

from headrace import Message, Router
from headrace.middlewares import InstantAck
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from tests.chaos.record import STAGES, Began, Ended, Journal, number_in, payload

CONCURRENCY = 32
LONGEST_CALL = 0.02
FAILURE_RATE = 0.002


class Orders(msgspec.Struct):
    """What a worker is told, as JSON in its only argument."""

    name: str
    stage: str
    url: str
    options: dict[str, float]
    directory: str
    seed: int
    ack_early: bool


async def work(orders: Orders) -> None:
    name, stage = orders.name, orders.stage
    source, target = STAGES[stage]
    journal = Journal(Path(orders.directory), name)
    chance = random.Random(f"{orders.seed} {name}")
    router = Router("chaos", from_url(orders.url, **orders.options))
    router.add_plugin(SignalsHandler())
    if orders.ack_early:
        router.add_middleware(InstantAck())
    # With early acks no call fails, so that whatever is lost is lost to a fault.
    failure_rate = 0.0 if orders.ack_early else FAILURE_RATE

    @router.handler(stage, topic=source, publish_to=target, group=stage, concurrency=CONCURRENCY)
    async def relay(message: Message) -> bytes:
        call = (name, stage, message.key, number := number_in(message.payload))
        succeeded = False
        journal.write(Began(time.time(), *call))
        try:
            await anyio.sleep(chance.uniform(0, LONGEST_CALL))
            if chance.random() < failure_rate:
                raise RuntimeError("failed on purpose")
            succeeded = True
        finally:
            journal.write(Ended(time.time(), *call, succeeded))
        return payload(target, number)

    await router.run()


if __name__ == "__main__":
    anyio.run(work, msgspec.json.decode(sys.argv[1], type=Orders))
