"""One stage of the pipeline, as a process to kill or freeze."""

import asyncio
import random
import sys
import time
from pathlib import Path

import anyio
import msgspec

from headrace import AlreadyHandled, Backoff, Message, Router
from headrace.middlewares import InstantAck
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from tests.chaos.effects import Effects
from tests.chaos.load import LEASE, has_effect, trouble_with
from tests.chaos.record import COPIER, STAGES, TOPICS, Began, Ended, Journal, number_in, payload

CONCURRENCY = 32
LONGEST_CALL = 0.02
WAITING_SHARE = 0.1  # of the calls. The others only yield, so that batches are large.
FAILURE_RATE = 0.002
SLOW_CALL = 0.4 * LEASE  # long enough to need a renewal
FAILING_ATTEMPTS = 4
BACKOFF = Backoff(0.1, 1.3, 4)  # The third wait and the fourth are long enough for a hand-back.


class Orders(msgspec.Struct):
    """What a worker is told, as JSON in its only argument."""

    name: str
    stage: str
    url: str
    options: dict[str, float]
    delay_url: str | None
    directory: str
    messages: int
    seed: int
    ack_early: bool


async def copy(message: Message) -> Message:
    return message.copy()


async def work(orders: Orders) -> None:
    name, stage = orders.name, orders.stage
    source, target = STAGES[stage]
    journal = Journal(Path(orders.directory), name)
    chance = random.Random(f"{orders.seed} {name}")
    router = Router("chaos", bus := from_url(orders.url, **orders.options))
    has_effects = target == TOPICS[-1] and hasattr(bus, "mark_handled")
    effects = Effects(orders.url, bus, target) if has_effects else None
    router.add_plugin(SignalsHandler())
    if orders.ack_early:
        router.add_middleware(InstantAck())
    if orders.delay_url and source == TOPICS[0]:
        router.add_handler(
            COPIER,
            copy,
            topic=source,
            subscriber=from_url(orders.delay_url, lease=LEASE),
            publish_to=source,
            group=COPIER,
        )

    @router.handler(
        stage,
        topic=source,
        publish_to=target,
        group=stage,
        concurrency=CONCURRENCY,
        redelivery=BACKOFF,
    )
    async def relay(message: Message) -> bytes | None:
        call = (name, stage, message.key, number := number_in(message.payload))
        succeeded, trouble = False, trouble_with(number, stage)
        is_applied = effects and has_effect(number, orders.messages)
        journal.write(Began(time.time(), *call))
        try:
            wait = chance.uniform(0, LONGEST_CALL) if chance.random() < WAITING_SHARE else 0
            await asyncio.sleep(SLOW_CALL if trouble == "slow" else wait)
            keeps_failing = trouble == "fails" and message.attempt <= FAILING_ATTEMPTS
            # With early acks no call fails, so that whatever is lost is lost to a fault.
            if (keeps_failing or chance.random() < FAILURE_RATE) and not orders.ack_early:
                raise RuntimeError("failed on purpose")
            if is_applied:
                await effects.apply(message)
            succeeded = True
        except AlreadyHandled:
            succeeded = True
            raise
        finally:
            journal.write(Ended(time.time(), *call, succeeded))
        return None if is_applied else payload(target, number)

    await router.run()


if __name__ == "__main__":
    anyio.run(work, msgspec.json.decode(sys.argv[1], type=Orders))
