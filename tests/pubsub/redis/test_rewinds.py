"""A Redis that goes back in time, and then gives the lost entries' ids to new ones."""

import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import anyio
import pytest
import redis

from headrace import BrokerError, Message, Router
from headrace.backend import HandBack
from headrace.pubsub.redis import RedisPubSub, _member, _readers
from tests.support.availability import or_skip
from tests.support.messages import numbered, numbers
from tests.support.proxy import Proxy
from tests.support.redis_rewind import rewinding
from tests.support.redis_server import RedisServer
from tests.support.waiting import drained, lines, until, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, logs):
    monkeypatch.setattr(_readers, "LONGEST_BLOCK", 0.1)
    monkeypatch.setattr(_member, "LONGEST_BLOCK", 0.1)


@pytest.fixture(params=["made again", "restored backup", "promoted replica"])
async def scene(request, topic):
    """`go_back()` returns to the state at `note()`. The clock is an hour behind the ids."""
    ahead = f"{int(time.time() + 3600) * 1000}-0"

    def make_stream():
        client.xadd(topic, {"": ""}, id=ahead, maxlen=0, approximate=False)

    def note():
        if request.param == "restored backup":
            client.save()
        elif request.param == "promoted replica":
            replica.replicaof("127.0.0.1", server.port)
            wait_until(lambda: replica.info("replication")["master_link_status"] == "up")
            replica.replicaof("NO", "ONE")

    def go_back():
        if request.param == "made again":
            client.delete(topic)
            make_stream()
        elif request.param == "restored backup":
            server.kill()
            server.start()
        else:
            proxy.lead_to(standby.port)
            proxy.cut()

    with or_skip(), ExitStack() as stack:
        server = stack.enter_context(RedisServer("--repl-diskless-sync-delay", 0))
        if request.param == "promoted replica":
            replica = redis.from_url((standby := stack.enter_context(RedisServer())).url)
        client, proxy = redis.from_url(server.url), stack.enter_context(Proxy(server.port))
        make_stream()
        async with RedisPubSub(f"redis://127.0.0.1:{proxy.port}", lease=2) as bus:
            yield SimpleNamespace(bus=bus, note=note, go_back=go_back)


async def stubbornly(step, *arguments):
    async def succeeds():
        with suppress(BrokerError):
            return [await step(*arguments)]

    return (await until(succeeds))[0]


async def fetched(subscription, count):
    messages = []
    while len(messages) < count:
        messages += await stubbornly(subscription.fetch, count - len(messages))
    return messages


@pytest.mark.parametrize(("verdict", "keys"), [("ack", 0), ("ack", 2), ("hand back", 2)])
async def test_an_old_verdict_leaves_alone_what_another_member_has_under_its_id(
    scene, topic, logs, verdict, keys
):
    bus = scene.bus
    async with bus.subscribe(topic, group="g") as old:
        old.order_by(lambda message: message.key, lambda: 100)
        scene.note()
        await bus.publish(topic, *numbered(4, keys=keys))
        lost = await fetched(old, 4)
        scene.go_back()
        await stubbornly(bus.publish, topic, *numbered(4, 100, keys=keys))
        async with bus.subscribe(topic, group="g") as other:
            assert [m.receipt for m in await fetched(other, 4)] == [m.receipt for m in lost]
            if verdict == "ack":
                await stubbornly(old.commit, lost)
            else:
                due = time.monotonic() + 3600
                await stubbornly(old.hand_back, [HandBack(m, m.key, due, 2, None) for m in lost])
            backlog = await bus.backlog(topic, "g")
    assert (backlog.pending, backlog.set_aside) == (4, 0)
    assert lines(logs, "gone back in time")


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_handler_finishes_what_was_lost_and_handles_all_that_is_new(scene, topic, atomic):
    bus, go_on, calls = scene.bus, anyio.Event(), []

    async def work(number: int):
        await go_on.wait()
        calls.append(number)
        return number

    router = Router("test", bus, close_pubsubs=False)
    options = {"publish_to": "out", "atomic": atomic, "concurrency": 20}
    handler = router.add_handler("h", work, topic=topic, group="g", **options)
    async with router:
        scene.note()
        await bus.publish(topic, *numbered(5))
        await until(lambda: handler.stats().running == 5)
        scene.go_back()
        await stubbornly(bus.publish, topic, *numbered(8, 100))
        await until(lambda: handler.stats().running == 13)
        go_on.set()
        await drained(bus, topic, "g")
    outputs = [message async for batch in bus.history("out") for message in batch]
    assert sorted(calls) == sorted(numbers(outputs)) == [*range(5), *range(100, 108)]


@pytest.mark.parametrize(("lost", "new"), [(5, 2), (5, 5), (20, 100)])
async def test_a_private_reader_gets_each_new_message_once(scene, topic, logs, lost, new):
    bus = scene.bus
    await bus.publish(topic, *numbered(3, -3))
    async with bus.subscribe(topic) as reader:
        scene.note()
        await bus.publish(topic, *numbered(lost))
        await fetched(reader, lost)
        scene.go_back()
        await stubbornly(bus.publish, topic, *numbered(new, 100))
        assert numbers(await fetched(reader, new)) == list(range(100, 100 + new))
    assert len(lines(logs, "gone back in time")) == 1


async def test_a_private_reader_far_past_the_backup_skips_nothing(bus, redis_url, topic):
    async with bus.subscribe(topic) as reader:
        await bus.publish(topic, *numbered(1000))
        async with rewinding(redis_url, topic) as rewind:
            await bus.publish(topic, *numbered(3000, 1000))
            for _ in range(200):
                await fetched(reader, 20)
            await rewind()
        await bus.publish(topic, *numbered(3500, 10_000))
        seen = []
        while 13_499 not in seen:
            seen += numbers(await reader.fetch(1000))
    assert seen[-3500:] == list(range(10_000, 13_500))


async def test_a_backup_older_than_a_private_reader_is_not_replayed_to_it(bus, client, topic):
    for number in range(1, 101):
        await client.xadd(topic, {"payload": number}, id=f"{number}-0")
    backup = await client.dump(topic)
    await bus.publish(topic, *numbered(100))
    async with bus.subscribe(topic) as reader:
        await client.restore(topic, 0, backup, replace=True)
        await bus.publish(topic, Message("new"))
        assert [message.payload for message in await fetched(reader, 1)] == [b"new"]


async def test_a_private_reader_gets_an_entry_of_the_millisecond_of_its_start(bus, client, topic):
    await client.xadd(topic, {"payload": "old"}, id="1-0")
    backup = await client.dump(topic)
    lost_id = await client.xadd(topic, {"payload": "lost"})
    async with bus.subscribe(topic) as reader:
        await client.restore(topic, 0, backup, replace=True)
        await client.xadd(topic, {"payload": "new"}, id=lost_id)
        assert [message.payload for message in await fetched(reader, 1)] == [b"new"]


@pytest.mark.parametrize("group", ["g", None])
async def test_entries_of_other_programs_are_told_apart_by_content(bus, client, topic, group):
    async with bus.subscribe(topic, group=group) as reader:
        await client.xadd(topic, {"payload": "old"}, id="1-1")
        old = await fetched(reader, 1)
        await client.delete(topic)
        await client.xadd(topic, {"payload": "new"}, id="1-1")
        [new] = await fetched(reader, 1)
        await reader.commit(old)
        assert new.payload == b"new"
        assert group is None or (await bus.backlog(topic, group)).pending == 1


@pytest.mark.parametrize("group", ["g", None])
async def test_an_entry_that_is_deleted_after_its_read_is_no_rewind(
    bus, client, topic, logs, group
):
    async with bus.subscribe(topic, group=group) as reader:
        for number in range(3):
            await bus.publish(topic, *numbered(2, 2 * number))
            messages = await fetched(reader, 2)
            await client.xdel(topic, messages[-1].receipt)
            await reader.commit(messages)
            assert numbers(messages) == [2 * number, 2 * number + 1]
    assert not lines(logs, "gone back in time")


async def test_a_key_whose_acks_were_lost_is_repeated_in_order(bus, redis_url, topic):
    async with bus.subscribe(topic, group="g") as member:
        member.order_by(lambda message: message.key, lambda: 100)
        await bus.publish(topic, *numbered(4, keys=1))
        async with rewinding(redis_url, topic) as rewind:
            first = await fetched(member, 4)
            await member.commit(first[:2])
            await rewind()
        assert numbers(await fetched(member, 4)) == [0, 1, 2, 3]
        assert [message.withdrawn for message in first[2:]] == [True, True]
