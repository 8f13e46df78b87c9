"""What survives a trip through RabbitMQ and NATS, and what is refused."""

import anyio
import pytest

from headrace import ArgumentError, BrokerError, Message, PublishError, Reject, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from tests.support import free_port
from tests.support.waiting import drained

pytestmark = [pytest.mark.anyio, pytest.mark.broker]

NAMES = [
    "",
    " ",
    "two words",
    "a:b",
    "n" * 300,
    "CC",
    "BCC",
    "Status",
    "x-delivery-count",
    "\udcff",
]
NAMES += ["x-death", "Nats-Msg-Id", "nats-rollup", "Nats-Expected-Stream", "x-request-id", "é\n"]
NAMES += ["_watermill_message_uuid", "_headrace_key", "_headrace_escaped_v1"]
VALUES = [
    "",
    " padded ",
    "a\r\nb: c",
    "line\n",
    "\0",
    "\udcfe",
    "\u2003wide\u2003",
    "503",
    "🌊" * 500,
]


async def read(bus, topic, count, group="g"):
    messages = []
    async with bus.subscribe(topic, group=group) as member:
        with anyio.fail_after(20):
            while len(messages) < count:
                messages += await member.fetch(1000)
        await member.commit(messages)
    return messages


async def test_any_metadata_key_and_uuid_survive(bus, topic):
    sent = [Message(metadata={name: value}) for name in NAMES for value in VALUES]
    sent += [Message(uuid=value, key=value) for value in VALUES if value]
    sent += [Message("again", uuid="same"), Message("again", uuid="same")]
    await bus.publish(topic, *sent)

    def contents(messages):
        return [(m.uuid, m.key, m.metadata, m.payload) for m in messages]

    assert contents(await read(bus, topic, len(sent))) == contents(sent)


@pytest.mark.parametrize(
    "large", [Message(bytes(16 * 1024 * 1024)), Message(metadata={"note": "é" * 70_000})], ids=repr
)
async def test_a_message_that_is_too_large_is_refused_for_good(bus, topic, large):
    with pytest.raises(PublishError, match="the limit is") as caught:
        await bus.publish(topic, small := Message("small"), large)
    assert (caught.value.permanent, caught.value.unsent) == (True, [small, large])

    await bus.publish(topic, Message(bytes(1_000_000)))
    assert [len(message.payload) for message in await read(bus, topic, 1)] == [1_000_000]


async def test_names_that_differ_stay_apart(bus, topic):
    pairs = [("_a", "b"), ("", "a_b"), (":a", "b"), ("", "a:b"), (".é", "é ."), ("#C3", "#turn")]
    for suffix, group in pairs:
        async with bus.subscribe(topic + suffix, group=group):
            pass
    for suffix in {suffix for suffix, _ in pairs}:
        await bus.publish(topic + suffix, Message(suffix))
    for suffix, group in pairs:
        assert [m.payload.decode() for m in await read(bus, topic + suffix, 1, group)] == [suffix]
    with pytest.raises(ArgumentError, match="too long"):
        await bus.publish("t" * 300, Message())


async def test_a_delay_is_refused(bus, topic):
    with pytest.raises(ArgumentError, match="cannot delay"):
        await bus.publish(topic, Message(delay=5))


async def test_a_poison_topic_loses_nothing_though_it_is_being_watched(bus, topic):
    async def refuse(_: bytes):
        raise Reject("it is bad")

    router = Router("poisoner", bus, close_pubsubs=False)
    router.add_middleware(PoisonQueue(f"{topic}.poison", max_attempts=1))
    router.add_handler("refuse", refuse, topic=topic, group="g")
    async with bus.subscribe(f"{topic}.poison") as watcher, router:
        await bus.publish(topic, *(Message(str(n), key="k") for n in range(5)))
        with anyio.fail_after(20):
            await watcher.fetch(1)
        await drained(bus, topic, "g")

    assert [int(m.payload) for m in await read(bus, f"{topic}.poison", 5)] == list(range(5))


async def test_a_publish_gives_up_in_an_outage_and_works_after_it(distant_bus, proxy, topic):
    await distant_bus.publish(topic, Message("before"))
    proxy.stall()
    with pytest.raises(PublishError, match="no answer came in time") as caught:
        await distant_bus.publish(topic, Message("during"))
    assert not caught.value.permanent
    proxy.resume()
    await distant_bus.publish(topic, *caught.value.unsent)
    assert (await read(distant_bus, topic, 2))[1].payload == b"during"


@pytest.mark.parametrize("scheme", ["amqp", "nats"])
async def test_a_wrong_address_is_named_without_its_password(scheme):
    async with from_url(f"{scheme}://ada:hunter2@127.0.0.1:{(port := free_port())}") as bus:
        with pytest.raises(BrokerError, match=f"127.0.0.1:{port}") as caught:
            await bus.check_connection()
    assert "hunter2" not in f"{caught.value} {bus!r}"


@pytest.mark.parametrize("scheme", ["amqp", "nats"])
@pytest.mark.parametrize(
    "rest",
    ["", "127.0.0.1:port", "ada:hun/ter2@127.0.0.1", "127.0.0.1?hunter2=1", "h?cafile=/none"],
)
def test_a_bad_url_is_refused_without_being_quoted(scheme, rest):
    with pytest.raises(ArgumentError) as caught:
        from_url(f"{scheme}://{rest}")
    assert "ter2" not in str(caught.value)
