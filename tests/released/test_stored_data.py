"""Today's code opens what the first release stored."""

import json
import shutil

import anyio
import pytest
from aiokafka import TopicPartition

from headrace import Limited, Message, Router
from headrace.backend import SeekResult
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub import from_url
from tests.cli.command import HEADRACE
from tests.released.scene import (
    ACKED,
    DECADES,
    KAFKA_DATA,
    ORDERS,
    REDIS_DATA,
    REFUNDS,
    contents,
)
from tests.support import RedisServer, or_skip
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import drained

pytestmark = [pytest.mark.anyio, pytest.mark.broker]


@pytest.fixture
def server():
    with or_skip():
        server = RedisServer()
        shutil.copy(REDIS_DATA, server.directory / "dump.rdb")
        with server:
            yield server


@pytest.fixture(params=["redis", "kafka"])
def place(request, topic):
    """A broker's URL, and what the names of the release's topics begin with there."""
    if request.param == "redis":
        return request.getfixturevalue("server").url, ""
    url = request.getfixturevalue("kafka_url")
    anyio.run(restore_kafka, url, topic)
    return url, topic


async def restore_kafka(url, prefix):
    def raw(text):
        return None if text is None else text.encode("latin-1")

    data = json.loads(KAFKA_DATA.read_text())
    async with OtherClients(url) as clients, clients.producer() as producer:
        for name, records in data["records"].items():
            await clients.create(prefix + name, config={"retention.ms": "-1"})
            for record in records:
                await producer.send_and_wait(
                    prefix + name,
                    raw(record["value"]),
                    raw(record["key"]),
                    timestamp_ms=record["timestamp"],
                    headers=[(name, raw(value)) for name, value in record["headers"].items()],
                )
        for group, commit in data["commits"].items():
            async with clients.consumer(group_id=prefix + group) as consumer:
                consumer.assign([partition := TopicPartition(f"{prefix}orders", 0)])
                await consumer.commit({partition: tuple(commit)})


async def handled(url, topic, group, *middlewares):
    """The messages that reach the function until the group has nothing left, key by key."""
    calls = []

    async def note(message: Message) -> None:
        calls.append(message)

    router = Router("shop", bus := from_url(url))
    router.add_handler(group, note, topic=topic, group=group, middlewares=middlewares)
    async with router:
        await drained(bus, topic, group, 60)
    return by_key(calls)


def by_key(messages):
    return contents(sorted(messages, key=lambda message: message.key or ""))


async def poison(action, url, topic, *more):
    ended = await anyio.run_process([HEADRACE, "poison", action, url, topic, "--json", *more])
    return list(map(json.loads, ended.stdout.splitlines()))


async def test_a_new_group_gets_every_message_whole(place):
    url, prefix = place
    assert await handled(url, f"{prefix}orders", f"{prefix}new") == by_key(ORDERS)


@pytest.mark.parametrize("group", ["stopped", "crashed"])
async def test_a_group_goes_on_with_what_it_had_not_acked_in_order(place, group):
    url, prefix = place
    left = [message for message in ORDERS if message.uuid not in ACKED]
    assert await handled(url, f"{prefix}orders", prefix + group) == by_key(left)


@pytest.mark.parametrize("group", ["stopped", "crashed"])
async def test_a_group_is_listed_counted_and_moved(place, group):
    url, prefix = place
    topic, group = f"{prefix}orders", prefix + group
    async with from_url(url) as bus:
        assert group in (await bus.topics())[topic]
        assert await bus.stuck(topic, group) == []
        left = len(ORDERS) - len(ACKED)
        assert await bus.seek(topic, group, "latest", dry_run=True) == SeekResult(0, left)
        assert await bus.seek(topic, group, "earliest") == SeekResult(len(ACKED), 0)
    assert await handled(url, topic, group) == by_key(ORDERS)


async def test_only_the_unresolved_poison_entry_is_listed_with_its_diagnosis(place):
    url, prefix = place
    [entry] = await poison("list", url, f"{prefix}poison")
    expected = {
        "uuid": "unresolved",
        "topic": "refunds",
        "handler": "pay",
        "group": "pay",
        "attempts": 1,
        "reason": "ValueError: the bank is down",
    }
    assert {name: entry[name] for name in expected} == expected


async def test_what_either_release_requeued_reaches_only_the_group_that_failed_it(server):
    assert await poison("requeue", server.url, "poison", "--all") == [{"requeued": 1}]
    assert await handled(server.url, "refunds", "pay") == by_key(REFUNDS[1:])
    assert await handled(server.url, "refunds", "audit") == by_key(REFUNDS)


async def test_deduplicate_remembers_what_the_release_handled(server):
    async with from_url(server.url) as bus:
        await bus.publish("orders", *ORDERS, new := Message(b"new"))
    once = Deduplicate(redis=server.url)
    assert await handled(server.url, "orders", "once", once) == by_key([new])


@pytest.mark.parametrize("name", ["mail", None])
async def test_a_throttle_waits_for_the_turn_that_the_release_took(server, name):
    with pytest.raises(Limited):
        await Throttle(1, DECADES, redis=server.url, name=name).acquire(max_wait=60)
