from contextlib import suppress

import aio_pika
import anyio
import pytest

from headrace import Message
from tests.go.test_messages import from_go, to_go
from tests.support.broker_fixtures import amqp_server, amqp_url, nats_server, nats_url  # noqa: F401
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

SAMPLES = [
    ("plain", b'{"id": 1}', {"colour": "red"}),
    ("empty", b"", {}),
    ("binary", bytes(range(256)), {"blank": "", "x-request-id": "7"}),
    ("ünïcödé", "привет".encode(), {"name": "🎉"}),
    ("large", b"x" * 500_000, {"long": "y" * 50_000} | {f"n{n}": str(n) for n in range(20)}),
]


@pytest.fixture(params=["amqp", "nats"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def started(url, topic, service):
    """RabbitMQ has nothing for Go's queue from before that was bound."""

    async def is_consuming():
        async with await aio_pika.connect(url) as connection:
            with suppress(aio_pika.exceptions.ChannelNotFoundEntity):
                queue = await (await connection.channel()).declare_queue(
                    f"{topic}_go", passive=True
                )
                return queue.declaration_result.consumer_count

    if url.startswith("amqp"):
        await until(is_consuming)
    return service


async def fetch(member, count):
    received = []
    with anyio.fail_after(60):
        while len(received) < count:
            received += await member.fetch(count)
    return received


@pytest.mark.parametrize("group", ["python", None])
async def test_messages_from_go_arrive_unchanged(bus, go, topic, group):
    async with bus.subscribe(topic, group=group) as member:
        await go("publish", topic, inputs=[to_go(*sample) for sample in SAMPLES]).finished()
        received = await fetch(member, len(SAMPLES))

    assert [(m.uuid, m.payload, m.metadata) for m in received] == SAMPLES


async def test_messages_reach_go_unchanged(url, bus, go, topic):
    service = await started(url, topic, go("print", topic))
    await bus.publish(topic, *(Message(p, uuid=u, metadata=m) for u, p, m in SAMPLES))

    assert list(map(from_go, await service.printed(len(SAMPLES)))) == SAMPLES


async def test_a_key_and_odd_metadata_survive_a_trip_through_go(url, bus, go, topic):
    sent = Message("there", key="ключ", metadata={"CC": " \udcff\n", "two words": ""})
    service = await started(url, topic, go("print", topic))
    await bus.publish(topic, sent)
    async with bus.subscribe(back := f"{topic}-back", group="python") as member:
        await go("publish", back, inputs=await service.printed(1)).finished()
        [message] = await fetch(member, 1)

    assert (message.uuid, message.key, message.metadata) == (sent.uuid, sent.key, sent.metadata)
