"""The same at-least-once worker on RabbitMQ and on NATS. It validates an order and awaits once.

Each has at most `WINDOW` messages unacked, and imports only its own library.
"""

import asyncio
from typing import Annotated

from benchmarks.contender import starting_line
from benchmarks.orders import Order, awaits_once

TOPIC = "orders"
GROUP = f"{TOPIC}_group"  # Repid allows no other name on NATS.
QUEUE = f"{TOPIC}:{GROUP}"
WINDOW = 1000


async def headrace(url: str, **settings: object) -> None:
    from headrace import Router
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    router.add_handler("work", awaits_once, topic=TOPIC, group=GROUP, **settings)
    starting_line()
    await router.run()


async def aio_pika_loop(url: str) -> None:
    """No framework: one ack covers each hundred messages."""
    import aio_pika

    channel = await (await aio_pika.connect(url)).channel()
    await channel.set_qos(WINDOW)
    queue = await channel.get_queue(QUEUE)
    messages = asyncio.Queue()
    starting_line()
    await queue.consume(messages.put)
    while True:
        for _ in range(100):
            await awaits_once(Order.model_validate_json((message := await messages.get()).body))
        await message.ack(multiple=True)


async def nats_py_loop(url: str) -> None:
    """No framework: large pulls, and acks that wait for no reply."""
    import nats

    reader = await (await nats.connect(url)).jetstream().pull_subscribe(TOPIC, GROUP)
    starting_line()
    while True:
        for message in await reader.fetch(WINDOW, timeout=60):
            await awaits_once(Order.model_validate_json(message.data))
            await message.ack()


async def faststream_on_rabbitmq(url: str) -> None:
    """Type casting and logging are off."""
    from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

    broker = RabbitBroker(url, logger=None, apply_types=False)
    queue, channel = RabbitQueue(QUEUE, declare=False), Channel(prefetch_count=WINDOW)
    await _run_faststream(broker, queue, channel=channel)


async def faststream_on_nats(url: str) -> None:
    """Likewise, with large pulls."""
    from faststream.nats import JStream, NatsBroker, PullSub

    broker = NatsBroker(url, logger=None, apply_types=False)
    stream, pulls = JStream(TOPIC, declare=False), PullSub(WINDOW)
    await _run_faststream(broker, TOPIC, stream=stream, durable=GROUP, pull_sub=pulls)


async def _run_faststream(broker, source: object, **settings: object) -> None:
    from faststream import AckPolicy

    async def decoder(message) -> Order:
        return Order.model_validate_json(message.body)

    policy = AckPolicy.NACK_ON_ERROR
    broker.subscriber(source, ack_policy=policy, decoder=decoder, **settings)(awaits_once)
    starting_line()
    await broker.start()
    await asyncio.Event().wait()


async def repid_on_rabbitmq(url: str, *, tasks_limit: int) -> None:
    from repid.connections.amqp import AmqpServer

    server = AmqpServer(url, subscribe_naming_strategy=lambda _: f"/queues/{QUEUE}")
    await _run_repid(server, tasks_limit)


async def repid_on_nats(url: str, *, tasks_limit: int) -> None:
    from repid.connections.nats import NatsServer

    await _run_repid(NatsServer(url), tasks_limit)


async def _run_repid(server, tasks_limit: int) -> None:
    """No routing by header, timeout or keep-alive."""
    from repid import FullPayload, Repid, Router
    from repid.router import catch_all_routing_strategy as any_message

    app, router = Repid(), Router()
    app.servers.register_server("default", server, is_default=True)

    @router.actor(channel=TOPIC, routing_strategy=any_message, timeout=0, keep_alive=False)
    async def work(order: Annotated[Order, FullPayload()]) -> None:
        await asyncio.sleep(0)

    app.include_router(router)
    starting_line()
    async with server.connection():
        await app.run_worker(tasks_limit=tasks_limit)
