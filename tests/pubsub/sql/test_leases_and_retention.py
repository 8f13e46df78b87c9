"""Members that die or freeze, atomic outputs, and the deleting of old messages."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import anyio
import pytest

from headrace import HeadraceError, Message, consume
from headrace.pubsub import from_url
from headrace.pubsub._poison import mark_of, unmarked
from headrace.pubsub.sql import _retention
from tests.support.databases import stored
from tests.support.messages import numbered, numbers
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

HOLDER = """
import sys, anyio
from headrace.pubsub import from_url

async def hold():
    async with from_url(sys.argv[1], lease=1).subscribe("t", group="g") as member:
        member.order_by(lambda message: message.key, lambda: 100)
        held = await member.fetch(4)
        if sys.argv[2]:
            await member.blame(held[1])
        print("holding", flush=True)
        await anyio.sleep_forever()

anyio.run(hold)
"""


@contextmanager
def holder(url, blames=""):
    command = [sys.executable, "-c", HOLDER, url, blames]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"holding\n" in process.stdout  # Log lines come before it.
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("blames", "deliveries"), [("", [2, 2, 2, 2, 1, 1]), ("yes", [1, 2, 1, 1, 1, 1])]
)
async def test_what_a_dead_member_held_comes_back_first_and_is_counted(
    bus, url, query, service, blames, deliveries
):
    seen = []
    await bus.publish("t", *numbered(6, keys=1))
    with holder(url, blames) as process:
        async with service(bus, lambda message: seen.append(message)):
            assert (await bus.backlog("t", "g")).pending == 4
            process.send_signal(signal.SIGKILL)
            await drained(bus, "t", "g")
    assert numbers(seen) == list(range(6))
    assert [message.deliveries for message in seen] == deliveries
    assert query("SELECT * FROM {}members") == query("SELECT * FROM {}pending") == []


async def test_a_call_that_outlasts_its_lease_runs_once(url, service):
    calls = []

    async def work(number: int):
        calls.append(number)
        await anyio.sleep(3 if number == 0 else 0)

    async with from_url(url, lease=1.5) as bus, service(bus, work), service(bus, work):
        await bus.publish("t", *numbered(3, keys=1))
        await drained(bus, "t", "g")
    assert calls == [0, 1, 2]


async def test_a_lone_member_that_blocks_past_its_lease_repeats_nothing(url, service):
    calls = []

    async def work(number: int):
        time.sleep(2 if number == 1 else 0)
        calls.append(number)

    async with from_url(url, lease=1.5) as bus:
        await bus.publish("t", *numbered(10, keys=1))
        async with service(bus, work):
            await drained(bus, "t", "g")
    assert calls == list(range(10))


async def test_a_call_whose_message_has_passed_on_is_cancelled(url, query, service):
    started, ended = anyio.Event(), []

    async def hang(number: int):
        if not started.is_set():
            started.set()
            try:
                await anyio.sleep_forever()
            finally:
                ended.append("cancelled")
        ended.append(number)

    async with from_url(url, lease=1) as bus, service(bus, hang) as router:
        await bus.publish("t", *numbered(2, keys=1))
        await started.wait()
        await bus.delete_group("t", "g")
        await until(lambda: len(ended) == 3)
    assert (ended, router.work.stats().acked) == (["cancelled", 0, 1], 2)


async def test_atomic_outputs_are_stored_with_the_ack(bus, url, service):
    async def split(number: int):
        return [Message(str(number), to="b"), Message(str(number), to="a")]

    await bus.publish("t", *numbered(300, keys=3))
    async with from_url(url) as twin, service(bus, split, publisher=twin, atomic=True):
        await drained(bus, "t", "g")
    for topic in "ab":
        assert sorted(numbers(await stored(bus, topic))) == list(range(300))


async def test_a_member_that_has_lost_a_message_stores_no_output_for_it(bus, query):
    await bus.publish("t", Message("0"))
    async with bus.subscribe("t", group="g") as slow:
        [lost] = await slow.fetch(1)
        query("UPDATE {}members SET expires = 0")
        async with bus.subscribe("t", group="g") as other:
            [taken] = await other.fetch(1)
            await slow.commit_with([(lost, [Message("1", to="out")])])
            for _ in range(2):
                await other.commit_with([(taken, [Message("2", to="out")])])
    assert (lost.withdrawn, taken.deliveries) == (True, 2)
    assert numbers(await stored(bus, "out")) == [2]


async def test_atomic_needs_one_database(bus, service, tmp_path):
    async with from_url(f"sqlite:///{tmp_path}/other.db") as other:
        with pytest.raises(HeadraceError, match="cannot be atomic"):
            await service(bus, lambda _: "", publisher=other, publish_to="x", atomic=True).run()


async def test_retention_deletes_only_what_is_old_and_every_group_is_done_with(bus, url, query):
    await bus.publish("t", *numbered(12_000))
    query("UPDATE {}messages SET published_at = 0 WHERE position <= 11500")

    async def left(first):
        await until(lambda: query("SELECT min(position) - 1 FROM {}messages") == [(first,)])

    async with bus.subscribe("t", group="slow") as member:
        fetched = await member.fetch(11_000)
        while len(fetched) < 11_000:
            fetched += await member.fetch(11_000 - len(fetched))
        await member.commit(fetched[:10_500] + fetched[10_501:])
    async with from_url(url, retention=timedelta(hours=1)) as keeper, consume(keeper, "t"):
        await left(10_500)
        await bus.delete_group("t", "slow")
        await left(11_500)
    async with consume(bus, "t", group="new") as messages:
        assert (await anext(messages)).payload == b"11500"
    assert (len(await stored(bus, "t")), await bus.written("t")) == (500, 12_000)


async def test_a_fetch_stops_at_a_few_mib(bus):
    await bus.publish("t", *[Message(b"x" * 2**20, key=str(n)) for n in range(20)])
    for group in ("g", "g", None):  # new, handed back, and private
        async with bus.subscribe("t", group=group, start="earliest") as subscription:
            assert len(await subscription.fetch(1000)) == 4


async def test_a_backlog_counts_each_kind_and_gives_the_oldest_age(bus, query):
    await bus.publish("t", *numbered(10, keys=1))
    query("UPDATE {}messages SET published_at = published_at - 100 WHERE position = 2")
    async with bus.subscribe("t", group="g") as member:
        member.order_by(lambda message: message.key, lambda: 3)
        await member.commit((await member.fetch(3))[:1])
        backlog = await bus.backlog("t", "g")
    assert (backlog.waiting, backlog.pending) == (7, 2)
    assert 100 <= backlog.oldest_age < 160


async def test_each_step_of_trimming_is_bounded_in_bytes(bus, query):
    await bus.publish("t", *numbered(50))
    query("UPDATE {}messages SET size = 1048576, published_at = 0")
    step = partial(_retention.trim, name=b"t", retention=1.0)
    assert await bus.run_transaction(step, lock="trim")
    assert len(await stored(bus, "t")) == 34
    await bus.trim("t", timedelta(seconds=1))
    assert await stored(bus, "t") == []


@pytest.mark.parametrize("is_resolved", [[], [0], [0, 2], [0, 1, 2]])
async def test_a_poison_entry_and_its_mark_are_kept_until_it_is_resolved(bus, url, is_resolved):
    for number in range(3):
        await bus.publish("poison", Message(str(number), metadata={"topic_poisoned": "t"}))
        await anyio.sleep(0.003)
    entries = await stored(bus, "poison")
    for number in is_resolved:
        await bus.publish("poison.resolved", Message.of(mark_of(bus, entries[number])))
    await anyio.sleep(0.003)
    async with from_url(url) as other:
        for topic in ("poison.resolved", "poison", "poison.resolved"):
            await other.trim(topic, 0)
    unresolved = [number for number in range(3) if number not in is_resolved]
    assert [n async for batch in unmarked(bus, "poison") for n in numbers(batch)] == unresolved
    assert numbers(await stored(bus, "poison")) == list(range(min(unresolved, default=3), 3))
    assert len(await stored(bus, "poison.resolved")) == (len(is_resolved) if unresolved else 0)


async def test_messages_with_no_key_count_as_held_until_they_are_acked(bus):
    await bus.publish("t", *numbered(10))
    async with bus.subscribe("t", group="g") as member:
        held = await member.fetch(8)
        await member.commit(held[:2] + held[3:6])
        backlog, moved = (
            await bus.backlog("t", "g"),
            await bus.seek("t", "g", "latest", dry_run=True),
        )
        await bus.copy_group("t", "g", "copy")
        await bus.trim("t", 0)
    assert (backlog.waiting, backlog.pending, moved.skipped) == (2, 3, 5)
    for group in ("g", "copy"):
        async with bus.subscribe("t", group=group) as member:
            assert sorted(numbers(await member.fetch(10))) == [2, 6, 7, 8, 9]
