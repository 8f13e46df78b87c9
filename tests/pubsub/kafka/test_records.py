"""What other programs write, and what they read of ours."""

import logging
import os
import struct
from collections import Counter

import anyio
import pytest
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from headrace import Message, PublishError, Router
from headrace.pubsub.kafka import TOMBSTONE
from tests.support.kafka_messages import fetch, numbered, numbers, read
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

UUID = "_watermill_message_uuid"
CODECS = ["gzip", "snappy", "lz4", "zstd"]


async def test_a_message_is_stored_in_watermills_format(bus, others, topic):
    message = Message("body", uuid="u-1", metadata={"a": "1", "b": "é"}, key="k")
    await bus.publish(topic, message, Message(uuid="u-2"))
    assert [(r.key, r.value, list(r.headers)) for r in await others.records(topic)] == [
        (b"k", b"body", [(UUID, b"u-1"), ("a", b"1"), ("b", "é".encode())]),
        (None, b"", [(UUID, b"u-2")]),
    ]


async def test_foreign_records_arrive_intact(bus, others, topic):
    await others.create(topic)
    headers = [("binary", b"\xff\x00"), ("null", None), ("twice", b"1"), ("twice", b"2")]
    async with others.producer() as producer:
        await producer.send(topic, b"\x80", b"\xfe\x01", headers=headers, timestamp_ms=10**12)
        await producer.send(topic, b"", headers=[(UUID, b"")])
    first, second = await read(bus, topic, 2)
    assert (first.payload, first.published_at) == (b"\x80", 10**9)
    assert first.key.encode("utf-8", "surrogateescape") == b"\xfe\x01"
    assert first.metadata == {"binary": "\udcff\0", "null": "", "twice": "2"}
    assert (second.receipt.partition, second.receipt.offset) == (0, 1)
    assert first.uuid != second.uuid
    assert [message.uuid for message in await read(bus, topic, 2)] == [first.uuid, second.uuid]


async def test_a_header_name_that_is_not_utf8_stops_nothing(bus, others, topic):
    await bus.publish(topic, Message("0"))
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1000)
    builder.append(0, 1000, b"k", b"1", [("name-X", b"v"), ("null", None)])
    builder.append(1, 2000, None, b"2", [])
    batch = builder.build().replace(b"name-X", b"name-\xff")
    struct.pack_into(">I", batch, 17, calc_crc32c(bytes(batch[21:])))
    client = AIOKafkaClient(bootstrap_servers=others.servers)
    await client.bootstrap()
    request = ProduceRequest(None, -1, 5000, [(topic, [(0, bytes(batch))])])
    await client.send(client.get_random_node(), request)
    await client.close()

    _, odd, plain = await read(bus, topic, 3)
    assert (odd.payload, odd.key, odd.metadata) == (b"1", "k", {"name-\udcff": "v", "null": ""})
    assert (plain.payload, plain.published_at, plain.receipt.offset) == (b"2", 2.0, 2)


async def test_a_tombstone_differs_from_an_empty_value_and_can_be_passed_on(bus, others, topic):
    await others.create(topic)
    async with others.producer() as producer:
        await producer.send(topic, None, b"k")
        await producer.send(topic, b"", b"k")
    messages = await read(bus, topic, 2)
    assert [(m.payload, TOMBSTONE in m.metadata) for m in messages] == [(b"", True), (b"", False)]
    await bus.publish(topic, *messages)
    assert [record.value for record in await others.records(topic)] == [None, b"", None, b""]


@pytest.mark.parametrize("codec", CODECS)
async def test_compressed_batches_are_read_and_written(connect, others, topic, group, codec):
    await others.create(topic)
    async with others.producer(compression_type=codec) as producer:
        for number in range(50):
            await producer.send(topic, b"%d" % number)
    async with connect(compression=codec) as bus:
        await bus.publish(topic, *numbered(50, 50))
        # The second reader starts in the middle of a batch.
        for expected in (range(20), range(20, 100)):
            async with bus.subscribe(topic, group=group) as subscription:
                await subscription.commit(messages := await fetch(subscription, len(expected)))
            assert numbers(messages) == list(expected)
    assert [int(record.value) for record in await others.records(topic)] == list(range(100))


async def test_only_committed_transactions_are_read_and_the_commit_passes_the_gaps(
    bus, connect, others, topic, group
):
    await others.create(topic)
    async with others.producer(transactional_id=topic) as producer:
        for values, is_kept in [([1, 2], True), ([3, 4], False), ([5], True), ([6], False)]:
            await producer.begin_transaction()
            for value in values:
                await producer.send_and_wait(topic, b"%d" % value)
            await (producer.commit_transaction() if is_kept else producer.abort_transaction())

    async def is_all_committed():
        return await others.committed(topic, group) == 10  # six records and four markers

    seen = []
    router = Router("r", bus, close_pubsubs=False)

    @router.handler("h", topic=topic, group=group)
    async def handle(number: int) -> None:
        seen.append(number)

    async with router:
        await until(is_all_committed)
    assert seen == [1, 2, 5]
    async with connect(read_committed=False) as reckless:
        assert numbers(await read(reckless, topic, 6)) == [1, 2, 3, 4, 5, 6]


async def test_keys_land_where_the_java_client_puts_them(bus, others, topic):
    await others.create(topic, 7)
    await bus.publish(topic, *numbered(40, keys=40))
    async with others.producer() as producer:
        for number in range(40):
            await producer.send(topic, b"", b"key-%d" % number)
    places = Counter((record.key, record.partition) for record in await others.records(topic))
    assert set(places.values()) == {2}


async def test_keys_can_land_where_sarama_puts_them(connect, others, topic):
    fnv1a = {"a": 0xE40C292C - 2**32, "foobar": 0xBF9CF968 - 2**32, "fo": 0x6222E842}
    await others.create(topic, 7)
    async with connect(key_hash="sarama") as bus:
        await bus.publish(topic, *(Message(key=key) for key in fnv1a))
    places = {record.key.decode(): record.partition for record in await others.records(topic)}
    assert places == {key: abs(signed) % 7 for key, signed in fnv1a.items()}


async def test_keys_can_land_where_librdkafka_puts_them(connect, others, topic):
    crc32 = {"a": 0xE8B7BE43, "123456789": 0xCBF43926, "foobar": 0x9EF61F95}
    await others.create(topic, 7)
    async with connect(key_hash="crc32") as bus:
        await bus.publish(topic, *(Message(key=key) for key in crc32))
    places = {record.key.decode(): record.partition for record in await others.records(topic)}
    assert places == {key: checksum % 7 for key, checksum in crc32.items()}


async def test_aiokafkas_other_options_are_passed_on(connect, topic, caplog):
    caplog.set_level(logging.DEBUG, "aiokafka.conn")
    async with connect(linger_ms=1, max_batch_size=100, fetch_max_bytes=54321) as bus:
        await bus.publish(topic, *numbered(10))
        assert numbers(await read(bus, topic, 10)) == list(range(10))
    assert "max_bytes=54321" in caplog.text


async def test_messages_without_a_key_are_spread_evenly(connect, topic):
    async with connect(partitions=4) as bus:
        await bus.publish(topic, *numbered(40))
        places = Counter(message.receipt.partition for message in await read(bus, topic, 40))
    assert places == {0: 10, 1: 10, 2: 10, 3: 10}


@pytest.mark.parametrize(
    ("unfit", "reason"),
    [
        (Message(bytes(2**21)), "max.message.bytes"),
        (Message(bytes(10**8)), "the most is"),
        (Message(metadata={UUID: "x"}), "reserved name"),
        (Message(metadata={"\udcff": "value"}), "surrogate"),
    ],
    ids=["size", "huge", "reserved", "name"],
)
async def test_a_message_that_cannot_be_stored_is_a_permanent_error(bus, topic, unfit, reason):
    with pytest.raises(PublishError, match=reason) as raised:
        await bus.publish(topic, unfit)
    assert (raised.value.permanent, raised.value.unsent) == (True, [unfit])


@pytest.mark.parametrize(
    ("config", "unfit"),
    [
        ({"max.message.bytes": "2000"}, Message(bytes(3000), key="k")),
        ({"cleanup.policy": "compact"}, Message("no key")),
    ],
    ids=["size", "compacted"],
)
async def test_a_record_that_the_broker_refuses_fails_alone(bus, others, topic, config, unfit):
    await others.create(topic, config=config)
    with pytest.raises(PublishError) as raised:
        await bus.publish(topic, *numbered(100, keys=1), unfit, *numbered(100, 100, keys=1))
    assert (raised.value.permanent, raised.value.unsent) == (True, [unfit])
    await bus.publish(topic, *numbered(1, 200, keys=1))
    assert [int(record.value) for record in await others.records(topic)] == list(range(201))


@pytest.mark.parametrize("size", [5000, 2**21], ids=["within a batch", "a batch of its own"])
async def test_one_output_that_is_too_large_fails_only_its_own_input(
    bus, others, topic, group, size
):
    await others.create(output := f"{topic}.out", config={"max.message.bytes": "4000"})
    await bus.publish(topic, *numbered(50))
    router, errors = Router("r", bus, close_pubsubs=False), {}

    @router.handler("h", topic=topic, group=group, publish_to=output)
    async def handle(number: int, message: Message) -> bytes | None:
        if message.last_error:
            errors[number] = message.last_error
            return None
        return bytes(size) if number == 7 else b"%d" % number

    async with router:
        await drained(bus, topic, group)
    assert list(errors) == [7]
    assert errors[7].permanent
    assert sorted(int(r.value) for r in await others.records(output)) == [*range(7), *range(8, 50)]


async def test_a_record_may_be_as_large_as_its_topic_allows(bus, others, topic):
    await others.create(topic, config={"max.message.bytes": "4000000"})
    await bus.publish(topic, Message(payload := os.urandom(3_000_000)))
    assert [message.payload for message in await read(bus, topic, 1)] == [payload]


async def test_batches_larger_than_a_partitions_share_of_the_buffer_all_arrive(connect, topic):
    async with connect(partitions=32) as bus:
        sent = [Message(os.urandom(900_000)) for _ in range(32)]
        await bus.publish(topic, *sent)
        assert {m.payload for m in await read(bus, topic, 32)} == {m.payload for m in sent}


async def test_cancelling_one_publish_does_not_fail_those_beside_it(bus, topic):
    await bus.publish(topic, Message("0", key="k"))

    async def give_up():
        with anyio.move_on_after(0.0005):
            await bus.publish(topic, Message("0", key="k"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(give_up)
        tasks.start_soon(bus.publish, topic, Message("1", key="k"))
    async with bus.subscribe(topic, start="earliest") as subscription:
        while numbers(await fetch(subscription, 1)) != [1]:
            pass
