"""Who holds an entry, and how it passes to another."""

import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import timedelta

import anyio
import pytest
import redis

from headrace import Message
from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import numbered, numbers
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


def collecting(seen):
    async def collect(message):
        seen.append(message)

    return collect


async def test_what_dead_consumers_held_is_recovered_and_then_they_are_removed(
    redis_url, client, topic, service, logs
):
    async with RedisPubSub(redis_url, lease=1) as bus:
        await bus.publish(topic, *numbered(3500))
        await client.xgroup_create(topic, "g", "0")
        await client.xreadgroup("g", "died-first", {topic: ">"}, count=3500)
        await client.xautoclaim(topic, "g", "died-claiming", 0, count=1200)
        await client.xdel(topic, (await client.xrevrange(topic, count=1))[0][0])

        async def only_the_living():
            names = [member["name"] for member in await client.xinfo_consumers(topic, "g")]
            return not any(name.startswith(b"died") for name in names)

        async with service(bus, collecting(seen := [])):
            await until(only_the_living)
            await drained(bus, topic, "g")
    assert sorted(numbers(seen)) == list(range(3499))
    assert Counter(message.deliveries for message in seen) == {3: 1200, 2: 2299}
    assert await client.xinfo_consumers(topic, "g") == []
    assert [line["entries"] for line in lines(logs, "before their ack")] == [1]


async def test_a_call_that_lasts_three_leases_runs_once_and_so_do_those_behind_it(
    redis_url, topic, service
):
    calls = []

    async def func(number: int):
        calls.append(number)
        await anyio.sleep(4.5 if number == 0 else 0)

    async with RedisPubSub(redis_url, lease=1.5) as bus:
        await bus.publish(topic, *numbered(20, keys=1))
        async with service(bus, func, concurrency=2) as first:
            await until(lambda: first.handlers["h"].stats().received == 20)
            async with service(bus, func):
                await drained(bus, topic, "g")
    assert calls == list(range(20))


async def test_a_running_peer_takes_over_what_is_released_without_waiting_for_the_lease(
    redis_url, topic, service
):
    async with RedisPubSub(redis_url, lease=600) as bus:
        await bus.publish(topic, *numbered(10))
        peer = service(bus, collecting(seen := []))
        async with anyio.create_task_group() as tasks:
            async with bus.subscribe(topic, group="g") as leaving:
                assert len(await leaving.fetch(10)) == 10
                tasks.start_soon(peer.run)
                await peer.wait_running()
            await drained(bus, topic, "g")
            await peer.close()
    assert [(int(m.payload), m.deliveries) for m in seen] == [(n, 1) for n in range(10)]


async def test_a_replica_with_a_shorter_lease_takes_nothing_from_a_live_one(
    redis_url, topic, service
):
    async with RedisPubSub(redis_url, lease=timedelta(minutes=10)) as slow:
        async with slow.subscribe(topic, group="g") as holder:
            await slow.publish(topic, *numbered(3))
            await holder.fetch(3)
            async with RedisPubSub(redis_url, lease=0.2) as quick:
                async with service(quick, collecting(seen := [])):
                    await anyio.sleep(0.6)
    assert seen == []


@pytest.mark.parametrize(("lost", "atomic"), [("all", False), ("all", True), ("group", True)])
async def test_a_full_window_goes_on_after_its_group_is_deleted(
    own_redis, topic, service, logs, lost, atomic
):
    seen, deleted = [], anyio.Event()

    async def func(number: int):
        await deleted.wait()
        seen.append(number)
        return number

    options = {"prefetch": 4, "concurrency": 4, "publish_to": "out", "atomic": atomic}
    async with RedisPubSub(own_redis.url) as bus, service(bus, func, **options) as router:
        await bus.publish(topic, *numbered(4, keys=4))
        await until(lambda: router.handlers["h"].stats().running == 4)
        if lost == "all":
            redis.from_url(own_redis.url).flushall()
        else:
            await bus.delete_group(topic, "g")
        deleted.set()
        await bus.publish(topic, Message("4", key="k0"))
        await until(lambda: 4 in seen)
        await drained(bus, topic, "g")
        outputs = [message async for batch in bus.history("out") for message in batch]
    assert sorted(numbers(outputs)) == list(range(5))


FREEZING = """
import os, signal, sys, anyio
from headrace import Router
from headrace.plugins import SignalsHandler
from headrace.pubsub.redis import RedisPubSub

router = Router("r", RedisPubSub(sys.argv[1], lease=1.5))
router.add_plugin(SignalsHandler())

@router.handler("h", topic=sys.argv[2], group="g", concurrency=2)
async def handle(number: int):
    print("call", number, file=sys.stderr, flush=True)
    if number == 0:
        while router.handlers["h"].stats().received < 20:
            await anyio.sleep(0.01)
        print("freezing", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)

anyio.run(router.run)
"""


async def test_a_consumer_that_wakes_past_its_lease_takes_nothing_back(redis_url, client, topic):
    command = [sys.executable, "-c", FREEZING, redis_url, topic]
    async with RedisPubSub(redis_url, lease=1.5) as bus:
        await bus.publish(topic, *numbered(20, keys=1))
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as frozen:
            try:
                assert [frozen.stderr.readline() for _ in "12"] == ["call 0\n", "freezing\n"]
                async with bus.subscribe(topic, group="g") as heir:
                    inherited = []
                    while len(inherited) < 20:
                        inherited += await heir.fetch(20)
                    frozen.send_signal(signal.SIGCONT)
                    await bus.publish(topic, Message("99"))
                    assert await anyio.to_thread.run_sync(frozen.stderr.readline) == "call 99\n"
                    await anyio.sleep(0.5)
                    frozen.terminate()
                    assert await anyio.to_thread.run_sync(frozen.stderr.read) == ""
                    pending = await client.xpending_range(topic, "g", "-", "+", 100)
                    assert len(pending) >= 19
                    assert {entry["times_delivered"] for entry in pending} == {2}
                    assert len({entry["consumer"] for entry in pending}) == 1
            finally:
                frozen.kill()


async def test_a_lone_consumer_that_overran_its_lease_loses_nothing(redis_url, topic, service):
    seen = []

    async def func(number: int):
        seen.append(number)
        if number == 50:
            time.sleep(0.5)

    async with RedisPubSub(redis_url, lease=0.3) as bus:
        await bus.publish(topic, *numbered(300, keys=1))
        async with service(bus, func):
            await drained(bus, topic, "g")
    assert sorted(set(seen)) == list(range(300))


@pytest.mark.parametrize("deleted", ["stream", "group"])
async def test_a_deleted_stream_or_group_is_made_again(bus, client, topic, service, logs, deleted):
    async with service(bus, collecting(seen := [])):
        await bus.publish(topic, *numbered(5))
        await drained(bus, topic, "g")
        await (client.delete(topic) if deleted == "stream" else bus.delete_group(topic, "g"))
        await bus.publish(topic, *numbered(5, 5))
        await until(lambda: len(seen) == 10)
        await drained(bus, topic, "g")
    assert numbers(seen) == list(range(10))
    assert [line["log_level"] for line in lines(logs, "made again")] == ["warning"]


async def test_held_messages_are_still_handled_after_their_entries_are_deleted(
    redis_url, client, topic, service
):
    seen, deleted = [], anyio.Event()

    async def func(number: int):
        await deleted.wait()
        seen.append(number)

    async with RedisPubSub(redis_url, lease=1.5) as bus:
        await bus.publish(topic, *numbered(5, keys=1))
        async with service(bus, func, concurrency=2) as router:
            await until(lambda: router.handlers["h"].stats().received == 5)
            await client.xtrim(topic, maxlen=0, approximate=False)
            await anyio.sleep(1.1)
            deleted.set()
            await until(lambda: len(seen) == 5)


async def test_entries_whose_claim_is_on_its_way_are_spared_by_a_blame(proxy, own_redis, topic):
    client = redis.from_url(own_redis.url)
    async with RedisPubSub(proxy.url) as bus, bus.subscribe(topic, group="g") as subscription:
        await bus.publish(topic, *numbered(3))
        ((_, entries),) = client.xreadgroup("g", "dead", {topic: ">"})
        client.xclaim(topic, "g", "dead", 0, [entry[0] for entry in entries], time=1, justid=True)
        proxy.stall()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(subscription.fetch, 3)
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(subscription.blame, None)
            await anyio.wait_all_tasks_blocked()
            proxy.resume()
        pending = client.xpending_range(topic, "g", "-", "+", 3)
    assert [entry["times_delivered"] for entry in pending] == [1, 1, 1]
