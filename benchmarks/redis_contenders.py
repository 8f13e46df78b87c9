"""The same at-least-once worker, written with several libraries.

Each imports its own library, so that no process carries the weight of another's.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated

from benchmarks.contender import starting_line
from benchmarks.orders import ORDER, Order, awaits_once, returns_a_result, takes_a_batch

INPUT, OUTPUT, GROUP = "input", "output", "bench"
PAYLOAD = b"x" * 256
CHASQUIMQ_STREAM = f"{{chasqui:{INPUT}}}:stream"
_UUID = b"_watermill_message_uuid"
_READ = 500


def entry(uuid: str | bytes, payload: bytes) -> dict[bytes, str | bytes]:
    return {_UUID: uuid, b"metadata": b"", b"payload": payload}


async def ignore(payload: bytes) -> None:
    pass


async def headrace(url: str, *, work: Callable = ignore, **settings: object) -> None:
    from headrace import Router
    from headrace.pubsub import from_url

    await _run(Router("bench", from_url(url)), work, **settings)


async def headrace_in_batches(url: str) -> None:
    from headrace import in_batches

    await headrace(url, work=in_batches(takes_a_batch, size=100, wait=0.01))


async def headrace_in_production(url: str, *, ports: tuple[int, int]) -> None:
    """As in docs/production.md."""
    from headrace import Router
    from headrace.middlewares import CorrelationId, PoisonQueue, SlowLog, Timeout
    from headrace.plugins import Health, LoopMonitor, Prometheus
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url, retention=7 * 86400))
    poison = PoisonQueue("poison", max_attempts=20, max_deliveries=5)
    router.add_middleware(CorrelationId(), SlowLog(), poison, Timeout(20))
    router.add_plugin(Health(port=ports[0]), Prometheus(port=ports[1]), LoopMonitor())
    await _run(router, returns_a_result, publish_to=OUTPUT, concurrency=100)


async def _run(router, work: Callable, **settings: object) -> None:
    router.add_handler("work", work, topic=INPUT, group=GROUP, **settings)
    starting_line()
    await router.run()


async def faststream(url: str) -> None:
    """The fastest settings found for a per-message handler.

    Type casting is off. A parser of our own spares it turning a foreign entry into JSON, and is
    quicker than its native format too. `max_workers` is 1, since 8 to 64 measured slower.
    """
    from faststream import AckPolicy
    from faststream.redis import RedisBroker, RedisStreamMessage, StreamSub

    broker = RedisBroker(url, logger=None, apply_types=False)
    client = await broker.connect()

    async def parser(raw: dict) -> RedisStreamMessage:
        uuid, payload = raw["data"][_UUID].decode(), raw["data"][b"payload"]
        return RedisStreamMessage(
            raw, payload, message_id=uuid, correlation_id=uuid, consumer=client, group=GROUP
        )

    async def decoder(message: RedisStreamMessage) -> Order:
        return Order.model_validate_json(message.body)

    broker.subscriber(
        stream=StreamSub(INPUT, group=GROUP, consumer="faststream", max_records=_READ),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        parser=parser,
        decoder=decoder,
    )(awaits_once)
    starting_line()
    await broker.start()
    await asyncio.Event().wait()


async def repid(url: str, *, tasks_limit: int) -> None:
    """Large reads, and no routing by header, timeout or keep-alive."""
    from repid import FullPayload, Repid, Router
    from repid.connections.redis import RedisServer
    from repid.router import catch_all_routing_strategy

    server = RedisServer(
        f"{url}?max_connections=2000",
        stream_name_strategy=lambda _: INPUT,
        consumer_group_strategy=lambda _: GROUP,
        batch_size=_READ,
    )
    app, router = Repid(), Router()
    app.servers.register_server("default", server, is_default=True)

    @router.actor(routing_strategy=catch_all_routing_strategy, timeout=0, keep_alive=False)
    async def work(order: Annotated[Order, FullPayload()]) -> None:
        await asyncio.sleep(0)

    app.include_router(router)
    starting_line()
    async with server.connection():
        await app.run_worker(tasks_limit=tasks_limit)


async def fill_chasquimq(url: str, count: int) -> None:
    from chasquimq import Queue

    async with Queue(INPUT, redis_url=url) as queue:
        await queue.add_bulk([{"name": "", "data": ORDER.model_dump()}] * count)


async def chasquimq(url: str, *, concurrency: int) -> None:
    """Large reads, and no events, delays or schedules."""
    from chasquimq import Job, Worker

    async def work(job: Job) -> None:
        Order.model_validate(job.data)
        await asyncio.sleep(0)

    off = dict.fromkeys(["events_enabled", "delayed_enabled", "run_scheduler"], False)
    options = {"group": GROUP, "concurrency": concurrency, "read_count": _READ}
    worker = Worker(INPUT, work, redis_url=url, **options, **off)
    starting_line()
    await worker.run()


async def plain_loop(url: str, *, work: Callable | None = None) -> None:
    """No framework: one read and one ack a batch, and with `work` a task for each message."""
    from redis.asyncio import Redis

    client, decode = Redis.from_url(url), Order.model_validate_json
    starting_line()
    while True:
        streams = await client.xreadgroup(GROUP, "plain", {INPUT: ">"}, count=_READ, block=1000)
        for _, entries in streams:
            if work:
                await asyncio.gather(*(work(decode(fields[b"payload"])) for _, fields in entries))
            await client.xack(INPUT, GROUP, *(entry_id for entry_id, _ in entries))
