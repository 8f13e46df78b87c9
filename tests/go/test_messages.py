from base64 import b64decode, b64encode

import anyio
import pytest

from headrace import Message, Reject, Router, consume
from headrace.middlewares import CorrelationId, PoisonQueue
from headrace.pubsub import from_url
from tests.cli.command import HEADRACE
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

SAMPLES = [
    ("plain", b'{"id": 1}', {"colour": "red"}),
    ("empty", b"", {}),
    ("binary", bytes(range(256)), {"blank": "", "nul": "a\0b"}),
    ("ünïcödé", "привет".encode(), {"名前": "🎉"}),
    ("large", b"x" * 500_000, {"long": "y" * 70_000} | {f"n{n}": str(n) for n in range(20)}),
]


def to_go(uuid, payload, metadata):
    return {"uuid": uuid, "payload": b64encode(payload).decode(), "metadata": metadata}


def from_go(line):
    return line["uuid"], b64decode(line["payload"]), line["metadata"]


async def read(bus, topic, count):
    received = []
    with anyio.fail_after(60):
        async with consume(bus, topic, start="earliest") as messages:
            while len(received) < count:
                received.append(message := await anext(messages))
                message.ack()
    return received


async def test_messages_from_go_arrive_unchanged(bus, go, topic):
    await go("publish", topic, inputs=[to_go(*sample) for sample in SAMPLES]).finished()

    received = await read(bus, topic, len(SAMPLES))

    assert [(m.uuid, m.payload, m.metadata) for m in received] == SAMPLES
    assert {message.key for message in received} == {None}


@pytest.mark.parametrize("key", [None, "customer-7"])
async def test_messages_reach_go_unchanged(bus, go, topic, key):
    await bus.publish(topic, *(Message(p, uuid=u, metadata=m, key=key) for u, p, m in SAMPLES))

    assert list(map(from_go, await go("print", topic).printed(len(SAMPLES)))) == SAMPLES


async def test_go_goes_on_where_our_group_stopped(bus, go, topic):
    router = Router("python", bus)
    router.add_handler("first", lambda message: None, topic=topic, group="shared")
    await bus.publish(topic, Message("handled", key="k"))
    async with router:
        await drained(bus, topic, "shared")
    await go("publish", topic, inputs=[to_go("left", b"", {})]).finished()

    assert (await go("print", topic, "-group=shared").printed(1))[0]["uuid"] == "left"


async def test_a_group_with_members_in_both_languages_loses_nothing(url, bus, go, topic):
    topic = f"{topic}.wide"
    if url.startswith("kafka"):
        async with OtherClients(url) as clients:
            await clients.create(topic, partitions=4)
    sent, ours = set(), set()

    async def note(message: Message):
        ours.add(message.uuid)

    def theirs():
        return {line["uuid"] for line in service.lines()}

    router = Router("python", bus)
    router.add_handler("note", note, topic=topic, group="shared")
    async with router:
        service = go("print", topic, "-group=shared")
        with anyio.fail_after(60):
            while min(len(ours), len(theirs())) < 50:
                await bus.publish(topic, *(batch := [Message("", key=str(n)) for n in range(20)]))
                sent.update(message.uuid for message in batch)
                await anyio.sleep(0.05)
        await until(lambda: ours | theirs() == sent, 60)


async def test_one_correlation_id_passes_through_both_languages(bus, go, topic):
    async def pass_on(payload: bytes):
        return payload

    router = Router("python", bus)
    router.add_middleware(CorrelationId())
    router.add_handler("pass_on", pass_on, topic=f"{topic}.out", publish_to=f"{topic}.replies")
    go("relay", topic, f"-to={topic}.out")
    async with router:
        await bus.publish(topic, Message("good", metadata={"correlation_id": "chain"}))
        [line] = await go("print", f"{topic}.replies").printed(1)

    assert from_go(line)[1:] == (b"good", {"correlation_id": "chain"})


async def test_both_languages_describe_a_poisoned_message_alike(bus, go, topic):
    async def refuse(_: bytes):
        raise Reject("it is bad")

    router = Router("python", bus)
    router.add_middleware(PoisonQueue(f"{topic}.poison", max_attempts=1))
    router.add_handler("relay", refuse, topic=topic)
    go("relay", topic, f"-to={topic}.out")
    async with router:
        await bus.publish(topic, Message("bad", uuid="u"))
        entries = list(map(from_go, await go("print", f"{topic}.poison").printed(2)))

    for uuid, payload, metadata in entries:
        assert (uuid, payload) == ("u", b"bad")
        assert (metadata["topic_poisoned"], metadata["handler_poisoned"]) == (topic, "relay")
        assert metadata["reason_poisoned"].endswith("it is bad")
        assert metadata["subscriber_poisoned"]


async def test_the_command_requeues_what_go_poisoned(url, bus, go, topic):
    relay = go("relay", topic, f"-to={topic}.out")
    await bus.publish(topic, Message("bad", uuid="u"))
    await read(bus, f"{topic}.poison", 1)
    relay.process.kill()

    requeue = ["poison", "requeue", url, f"{topic}.poison", "--all", "--broadcast"]
    await anyio.run_process([HEADRACE, *requeue], stderr=None)

    lines = await go("print", topic, "-group=other").printed(2)
    assert list(map(from_go, lines)) == [("u", b"bad", {})] * 2


@pytest.mark.parametrize("url", ["redis"], indirect=True)
async def test_go_gets_a_delayed_message_when_a_reader_of_ours_moves_it(bus, go, topic):
    await bus.publish(topic, Message("later", delay=0.2))
    await read(bus, topic, 1)

    [line] = await go("print", topic).printed(1)

    assert from_go(line)[1] == b"later"


@pytest.mark.parametrize("url", ["kafka"], indirect=True)
async def test_a_key_has_the_same_partition_in_both_languages(url, go, topic):
    topic, keys = f"{topic}.wide", [f"ключ-{number}" for number in range(50)]
    async with OtherClients(url) as clients:
        await clients.create(topic, partitions=7)
    inputs = [to_go(key, b"", {"partition_key": key}) for key in keys]
    await go("publish", topic, inputs=inputs).finished()

    async with from_url(url, key_hash="sarama") as bus:
        await bus.publish(topic, *(Message(b"", key=key) for key in keys))
        received = await read(bus, topic, 2 * len(keys))

    assert len({(message.key, message.receipt.partition) for message in received}) == len(keys)
