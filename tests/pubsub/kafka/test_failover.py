"""A cluster that loses one of its two brokers."""

from collections import Counter

import anyio
import pytest

from headrace import Router, current_handler
from headrace.pubsub.kafka import KafkaPubSub
from tests.support import KafkaBroker, or_skip
from tests.support.kafka_clients import OtherClients
from tests.support.kafka_messages import numbered
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

GROUPS = ["a", "b"]  # Their names hash to different partitions, and so to different coordinators.


@pytest.fixture
def brokers():
    settings = {
        "default.replication.factor": 2,
        "offsets.topic.num.partitions": 2,
        "offsets.topic.replication.factor": 2,
    }
    with or_skip(), KafkaBroker(settings) as survivor, survivor.companion() as doomed:
        yield survivor, doomed


async def test_leaders_and_coordinators_are_followed_when_their_broker_is_killed(
    brokers, record_property
):
    survivor, doomed = brokers
    bus = KafkaPubSub(doomed.bootstrap, create_topics=True, partitions=4)
    router, calls = Router("r", bus), Counter()
    await bus.publish("in", *numbered(2000, keys=100))

    async def relay(number: int) -> int:
        await anyio.sleep(0.01)
        calls[current_handler().group, number] += 1
        return number

    for group in GROUPS:
        router.add_handler(group, relay, topic="in", group=group, publish_to=group, concurrency=4)
    async with router:
        async with OtherClients(survivor.url) as others:
            assert {await others.admin.find_coordinator(group) for group in GROUPS} == {1, 2}
        await until(lambda: len(calls) > 500)
        doomed.kill()
        await until(lambda: len(calls) == 4000, 60)
        for group in GROUPS:
            await drained(bus, "in", group)
    async with OtherClients(survivor.url) as others:
        outputs = [[int(r.value) for r in await others.records(group)] for group in GROUPS]
    for stored in outputs:
        firsts = list(dict.fromkeys(stored))
        for key in range(100):
            assert [n for n in firsts if n % 100 == key] == list(range(key, 2000, 100))
    record_property("duplicates", duplicates := sum(map(len, outputs)) - 4000)
    print(f"{calls.total() - 4000} repeated calls and {duplicates} duplicate outputs")
