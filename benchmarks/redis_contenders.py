"""The same at-least-once worker, written several ways. With `relay` it republishes each payload.

Each imports its own library, so that no process carries the weight of another's.
"""

import asyncio
from collections.abc import Callable

INPUT, OUTPUT, GROUP = "input", "output", "bench"
PAYLOAD = b"x" * 256
_UUID = b"_watermill_message_uuid"
_READ = 500


def entry(uuid: str | bytes, payload: bytes) -> dict[bytes, str | bytes]:
    return {_UUID: uuid, b"metadata": b"", b"payload": payload}


async def ignore(payload: bytes) -> None:
    pass


async def await_once(payload: bytes) -> None:
    await asyncio.sleep(0)


async def pass_on(payload: bytes) -> bytes:
    return payload


async def headrace(
    url: str, *, work: Callable = ignore, relay: bool = False, **settings: object
) -> None:
    from headrace import Router
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    work, publish_to = (pass_on, OUTPUT) if relay else (work, None)
    router.add_handler("work", work, topic=INPUT, group=GROUP, publish_to=publish_to, **settings)
    await router.run()


async def faststream(
    url: str,
    *,
    work: Callable = ignore,
    relay: bool = False,
    decode: Callable[[bytes], object] = bytes,
    max_workers: int = 1,
    inject: bool = False,
) -> None:
    """The fastest settings found for a per-message handler.

    Type casting is off. A parser of our own spares it turning a foreign entry into JSON, and is
    quicker than its native format too. `max_workers` is 1, since 8 to 64 measured slower.
    `inject` turns on `Depends`, still without casting.
    """
    from faststream import AckPolicy
    from faststream.redis import RedisBroker, RedisStreamMessage, StreamSub

    options = {"serializer": None} if inject else {"apply_types": False}
    broker = RedisBroker(url, logger=None, **options)
    client = await broker.connect()

    async def parser(raw: dict) -> RedisStreamMessage:
        uuid, payload = raw["data"][_UUID].decode(), raw["data"][b"payload"]
        return RedisStreamMessage(
            raw, payload, message_id=uuid, correlation_id=uuid, consumer=client, group=GROUP
        )

    async def decoder(message: RedisStreamMessage) -> object:
        return decode(message.body)

    subscribe = broker.subscriber(
        stream=StreamSub(INPUT, group=GROUP, consumer="faststream", max_records=_READ),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        parser=parser,
        decoder=decoder,
        max_workers=max_workers,
    )
    subscribe(broker.publisher(stream=OUTPUT)(pass_on) if relay else work)
    await broker.start()
    await asyncio.Event().wait()


async def faststream_batches(url: str, *, relay: bool = False) -> None:
    """One call, one pipeline and one ack for 500 messages, which all fail if one does."""
    from faststream import AckPolicy
    from faststream.redis import RedisBroker, StreamSub
    from faststream.redis.message import RedisBatchStreamMessage

    broker = RedisBroker(url, logger=None, apply_types=False)
    client = await broker.connect()

    async def parser(raw: dict) -> RedisBatchStreamMessage:
        payloads = [fields[b"payload"] for fields in raw["data"]]
        return RedisBatchStreamMessage(raw, payloads, consumer=client, group=GROUP)

    async def decoder(message: RedisBatchStreamMessage) -> list[bytes]:
        return message.body

    @broker.subscriber(
        stream=StreamSub(INPUT, group=GROUP, consumer="faststream", max_records=_READ, batch=True),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        parser=parser,
        decoder=decoder,
    )
    async def work(payloads: list[bytes]) -> None:
        if relay:
            pipeline = client.pipeline(transaction=False)
            for payload in payloads:
                await broker.publish(payload, stream=OUTPUT, pipeline=pipeline)
            await pipeline.execute()

    await broker.start()
    await asyncio.Event().wait()


async def plain_loop(url: str, *, relay: bool = False) -> None:
    """No framework and no handler: one read, one pipeline and one ack a batch."""
    from redis.asyncio import Redis

    client = Redis.from_url(url)
    while True:
        streams = await client.xreadgroup(GROUP, "plain", {INPUT: ">"}, count=_READ, block=1000)
        for _, entries in streams:
            if relay:
                pipeline = client.pipeline(transaction=False)
                for _, fields in entries:
                    pipeline.xadd(OUTPUT, entry(fields[_UUID], fields[b"payload"]))
                await pipeline.execute()
            await client.xack(INPUT, GROUP, *(entry_id for entry_id, _ in entries))
