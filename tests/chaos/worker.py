"""One stage of the pipeline, or a worker for jobs, as a process to kill or freeze."""

import sys

import anyio
import msgspec

from headrace import Backoff, Message, Router
from headrace.middlewares import InstantAck
from headrace.plugins import SignalsHandler
from headrace.pubsub import PubSub, from_url
from tests.chaos import jobs
from tests.chaos.effects import Effects
from tests.chaos.handlers import Relay
from tests.chaos.load import LEASE
from tests.chaos.orders import Orders
from tests.chaos.record import COPIER, JOBS, STAGES, TOPICS

CONCURRENCY = 32
BACKOFF = Backoff(0.1, 1.3, 4)  # The third wait and the fourth are long enough for a hand-back.


async def copy(message: Message) -> Message:
    return message.copy()


def add_stage(router: Router, bus: PubSub, orders: Orders) -> None:
    source, target = STAGES[orders.stage]
    has_effects = target == TOPICS[-1] and hasattr(bus, "mark_handled")
    effects = Effects(orders.url, bus, target) if has_effects else None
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
    router.add_handler(
        orders.stage,
        Relay(orders, effects).function(),
        topic=source,
        publish_to=target,
        group=orders.stage,
        concurrency=CONCURRENCY,
        redelivery=BACKOFF,
    )


async def work(orders: Orders) -> None:
    router = Router("chaos", bus := from_url(orders.url, **orders.options))
    router.add_plugin(SignalsHandler())
    (jobs.add_worker if orders.stage == JOBS else add_stage)(router, bus, orders)
    await router.run()


if __name__ == "__main__":
    anyio.run(work, msgspec.json.decode(sys.argv[1], type=Orders))
