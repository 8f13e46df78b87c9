"""The stored format. What these tests pin must stay readable in every release."""

import json
import time
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import HeadraceError, Message, PublishError
from headrace.middlewares import PoisonQueue
from headrace.pubsub.redis import RedisPubSub, _wire
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio

GO_ENTRIES = json.loads(Path(__file__).with_name("watermill_entries.json").read_text())["entries"]


async def read(bus, topic):
    async with bus.subscribe(topic, start="earliest") as subscription:
        (message,) = await subscription.fetch(10)
    return message


@pytest.mark.parametrize("entry", GO_ENTRIES)
async def test_what_go_wrote_is_read_and_written_back_the_same(bus, client, topic, entry):
    fields = {name.encode(): bytes.fromhex(value) for name, value in entry["fields_hex"].items()}
    await client.xadd(topic, fields)
    message = await read(bus, topic)
    assert (message.payload.hex(), message.metadata) == (entry["payload_hex"], entry["metadata"])
    assert message.uuid == (entry["uuid"] or (await read(bus, topic)).uuid)
    assert abs(message.published_at - time.time()) < 300
    await bus.publish(topic, message)
    (_, written) = (await client.xrange(topic))[1]
    assert written == fields | {b"_watermill_message_uuid": message.uuid.encode()}


async def test_the_key_is_one_more_field(bus, client, topic):
    await bus.publish(topic, Message("body", uuid="u", key="k", to="not stored"))
    ((_, fields),) = await client.xrange(topic)
    assert fields == {
        b"_watermill_message_uuid": b"u",
        b"metadata": b"",
        b"payload": b"body",
        b"key": b"k",
    }


async def test_an_entry_with_no_payload_arrives_as_json_of_its_fields(bus, client, topic):
    await client.xadd(topic, {"sensor": "Київ", "raw": b"\xff"})
    assert json.loads((await read(bus, topic)).payload) == {"sensor": "Київ", "raw": "\udcff"}


@pytest.mark.parametrize(
    ("fields", "metadata"),
    [
        ({"source": "php"}, {"source": "php"}),
        ({"metadata": msgpack.packb({"n": 1, "b": b"x"})}, {"n": "1", "b": "x"}),
        ({"metadata": msgpack.packb(None)}, {}),
        ({"metadata": '{"a":"b"}'}, {"_headrace_unreadable_metadata": '{"a":"b"}'}),
    ],
)
async def test_nothing_that_a_foreign_entry_holds_is_dropped(bus, client, topic, fields, metadata):
    await client.xadd(topic, {"payload": "body"} | fields)
    message = await read(bus, topic)
    assert (message.payload, message.metadata) == (b"body", metadata)


NAMES = st.sampled_from([_wire.UUID, _wire.METADATA, _wire.PAYLOAD, _wire.KEY]) | st.binary()


@given(st.lists(st.tuples(NAMES, st.binary()), min_size=1))
def test_no_entry_fails_to_decode_or_to_be_published_again(pairs):
    [message] = _wire.decode("t", [(b"1-0", [part for pair in pairs for part in pair])], 1)
    assert all(type(text) is str for pair in message.metadata.items() for text in pair)
    assert _wire.encode(message)[2] == message.payload


async def test_what_cannot_be_stored_is_refused_for_good_and_nothing_is_sent(
    redis_url, client, topic
):
    changed = Message()
    changed.metadata["n"] = 1
    async with RedisPubSub(redis_url, max_size=100) as bus:
        with pytest.raises(PublishError, match="max_size") as caught:
            await bus.publish(topic, Message(), Message(bytes(101)))
        assert (caught.value.permanent, len(caught.value.unsent)) == (True, 2)
        with pytest.raises(HeadraceError, match="str to str"):
            await bus.publish(topic, changed)
    assert not await client.exists(topic)


async def test_input_past_the_limits_is_poisoned_and_the_handler_goes_on(
    redis_url, client, topic, service
):
    async def func(request: list):
        return Message(metadata={"big": "x" * 300_000}) if request == ["big"] else "fine"

    await client.xadd(topic, {"payload": b"[" * 100_000})
    await client.xadd(topic, {"payload": b'["big"]'})
    await client.xadd(topic, {"payload": b"[]", "metadata": b"\x91" * 100_000})
    poison = PoisonQueue(f"{topic}.poison", max_attempts=100)
    async with RedisPubSub(redis_url, max_size=200_000) as bus:
        async with service(bus, func, publish_to=f"{topic}.out", middlewares=[poison]):
            await drained(bus, topic, "g")
    entries = await client.xrange(f"{topic}.poison")
    deep, big = (msgpack.unpackb(fields[b"metadata"])["reason_poisoned"] for _, fields in entries)
    assert ("not JSON" in deep, "max_size" in big) == (True, True)
    assert await client.xlen(f"{topic}.out") == 1
