"""The same at-least-once worker, written three ways. With `relay` it republishes each payload.

Each imports its own library, so that no process carries the weight of another's.
"""

import asyncio

INPUT, OUTPUT, GROUP = "input", "output", "bench"
_UUID = b"_watermill_message_uuid"
_READ = 500


def entry(uuid: str | bytes, payload: bytes) -> dict[bytes, str | bytes]:
    return {_UUID: uuid, b"metadata": b"", b"payload": payload}


async def headrace(url: str, *, relay: bool = False) -> None:
    from headrace import Router
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))

    @router.handler("work", topic=INPUT, group=GROUP, publish_to=OUTPUT if relay else None)
    async def work(payload: bytes) -> bytes | None:
        return payload if relay else None

    await router.run()


async def faststream(url: str, *, relay: bool = False) -> None:
    """The fastest settings found for a per-message handler.

    Type casting is off. A parser of our own spares it turning a foreign entry into JSON, and is
    quicker than its native format too. `max_workers` stays 1, since 8 to 64 measured slower.
    """
    from faststream import AckPolicy
    from faststream.redis import RedisBroker, RedisStreamMessage, StreamSub

    broker = RedisBroker(url, logger=None, apply_types=False)
    client = await broker.connect()

    async def parse(raw: dict) -> RedisStreamMessage:
        uuid, payload = raw["data"][_UUID].decode(), raw["data"][b"payload"]
        return RedisStreamMessage(
            raw, payload, message_id=uuid, correlation_id=uuid, consumer=client, group=GROUP
        )

    async def decode(message: RedisStreamMessage) -> bytes:
        return message.body

    async def work(payload: bytes) -> bytes | None:
        return payload if relay else None

    subscribe = broker.subscriber(
        stream=StreamSub(INPUT, group=GROUP, consumer="faststream", max_records=_READ),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        parser=parse,
        decoder=decode,
    )
    subscribe(broker.publisher(stream=OUTPUT)(work) if relay else work)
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
