"""Keys through crashes, lost replies, upgrades and ACLs."""

import re
from functools import partial

import anyio
import pytest
import redis

from headrace import Backoff, BrokerError, Message, RetryLater, Router, in_batches
from headrace.middlewares import CircuitBreaker
from headrace.pubsub.redis import RedisPubSub
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


def noting(calls):
    async def note(number: int):
        calls.append(number)

    return note


def by_key(calls, keys):
    return [list(dict.fromkeys(n for n in calls if n % keys == key)) for key in range(keys)]


def expected(count, keys):
    return [list(range(key, count, keys)) for key in range(keys)]


async def test_a_silent_members_keys_pass_whole_and_its_call_is_cancelled(
    proxy, own_redis, topic, service, logs
):
    calls, cancelled, breaker = [], anyio.Event(), CircuitBreaker(failures=1)

    async def hang(_: bytes):
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with RedisPubSub(proxy.url, lease=1) as far, RedisPubSub(own_redis.url, lease=1) as near:
        await near.publish(topic, *numbered(10, keys=1))
        async with service(far, hang, concurrency=2, middlewares=[breaker]) as silent:
            await until(lambda: silent.handlers["h"].stats().received == 10)
            proxy.stall()
            await near.publish(topic, *numbered(10, 10, keys=1))
            async with service(near, noting(calls)):
                await drained(near, topic, "g")
            await until(cancelled.is_set, 2)  # sooner than its renewal times out
            proxy.resume()
    assert calls == list(range(20))
    assert silent.handlers["h"].stats().nacked == 0
    assert not lines(logs, "breaker")


async def test_a_member_that_cannot_renew_cancels_its_call_before_the_key_can_pass(
    own_redis, topic, service, logs
):
    cancelled = anyio.Event()

    async def hang_once(_: bytes):
        if not cancelled.is_set():
            try:
                await anyio.sleep_forever()
            finally:
                cancelled.set()

    async with RedisPubSub(own_redis.url, lease=1) as bus, service(bus, hang_once) as router:
        await bus.publish(topic, Message(key="k"))
        await until(lambda: router.handlers["h"].stats().running)
        own_redis.kill()
        await until(cancelled.is_set)
        await anyio.to_thread.run_sync(own_redis.start)
        await drained(bus, topic, "g")


@pytest.mark.parametrize("request_", [b"XREADGROUP", b"EVALSHA"])
async def test_lost_replies_cost_no_order(proxy, own_redis, topic, service, logs, request_):
    calls, failed = [], set()

    async def work(number: int):
        await anyio.sleep(0.001)
        if number % 7 == 0 and number not in failed:
            failed.add(number)
            raise ValueError
        calls.append(number)

    def has_handled(count):
        return len(calls) >= count

    options = {"concurrency": 2, "prefetch": 6, "redelivery": QUICKLY}
    async with RedisPubSub(proxy.url) as bus, RedisPubSub(own_redis.url) as direct:
        await direct.publish(topic, *numbered(1000, keys=5))
        async with service(bus, work, **options), service(bus, work, **options):
            while len(calls) < 700:
                await until(proxy.drop_reply_to(request_).is_set)
                await until(partial(has_handled, len(calls) + 25))
            await drained(direct, topic, "g")
    assert by_key(calls, 5) == expected(1000, 5)


async def test_a_group_of_the_first_release_goes_on_in_order(bus, client, topic, service):
    await bus.publish(topic, *numbered(3000, keys=10))
    await client.xgroup_create(topic, "g", "0")
    [(_, entries)] = await client.xreadgroup("g", "host-1-abcd", {topic: ">"}, count=1500)
    await client.xack(topic, "g", *(entry_id for entry_id, _ in entries[:100]))
    released = [entry_id for entry_id, _ in entries[100:]]
    await client.xclaim(topic, "g", "host-1-abcd", 0, released, time=1, retrycount=0, justid=True)
    async with service(bus, noting(calls := []), concurrency=4):
        await drained(bus, topic, "g")
    assert by_key(calls, 10) == [numbers[10:] for numbers in expected(3000, 10)]


async def test_another_program_may_claim_and_ack_what_waits(redis_url, client, topic, service):
    calls = []

    async def work(number: int):
        calls.append(number)
        if number == 0:
            raise RetryLater(1.5)

    async def all_wait():
        return (await bus.backlog(topic, "g")).set_aside == 10

    async with RedisPubSub(redis_url) as bus, service(bus, work):
        await bus.publish(topic, *numbered(10, keys=1))
        await until(all_wait)
        _, claimed, _ = await client.xautoclaim(topic, "g", "go", 0, count=5)
        await client.xack(topic, "g", *(entry_id for entry_id, _ in claimed))
        await drained(bus, topic, "g")
    assert calls == [0, 5, 6, 7, 8, 9]
    assert await client.keys(f"headrace:keys:*{topic}*") == []


async def test_what_waits_is_found_again_if_the_state_is_deleted(redis_url, client, topic, service):
    async def put_off(_: bytes):
        raise RetryLater(3600)

    async def all_wait():
        return (await bus.backlog(topic, "g")).set_aside == 2500

    async with RedisPubSub(redis_url, lease=1) as bus:
        await bus.publish(topic, *numbered(2500, keys=2))
        async with service(bus, put_off):
            await until(all_wait)
        await client.delete(*await client.keys(f"headrace:keys:*{topic}*"))
        async with service(bus, noting(calls := [])):
            await drained(bus, topic, "g")
    assert by_key(calls, 2) == expected(2500, 2)


@pytest.mark.parametrize("name", ["plain", "{tag}name", "odd}name", "odd{}name"])
async def test_an_idle_group_leaves_no_state(bus, client, topic, service, name):
    async def fail_once(message: Message):
        if message.attempt == 1 and message.payload in (b"0", b"100"):
            raise ValueError

    router = service(bus, noting([]))
    router.add_handler(
        "other", fail_once, topic=(topic := name + topic), group="g", redelivery=Backoff(1.3, 1.3)
    )
    await bus.publish(topic, *numbered(100, keys=3), Message("100"))
    async with router:
        await until(lambda: client.keys(f"headrace:keys:*{topic[-12:]}*:due"))
        assert [name for name in await bus.topics() if name.startswith("headrace:")] == []
        await drained(bus, topic, "g")
        left = await client.keys(f"headrace:keys:*{topic[-12:]}*")
        assert {key[-8:] for key in left} == {b":members"}
    assert await client.keys(f"headrace:keys:*{topic[-12:]}*") == []
    assert await client.xinfo_consumers(topic, "g") == []


async def test_deleting_a_group_deletes_its_state(bus, client, topic, service):
    async def put_off(_: bytes):
        raise RetryLater(3600)

    await bus.publish(topic, *numbered(5, keys=1))
    async with service(bus, put_off) as router:
        await until(lambda: router.handlers["h"].stats().nacked)
    await bus.delete_group(topic, "g")
    assert await client.keys(f"*{topic}*") == [topic.encode()]


async def test_what_waits_is_safe_from_retention(redis_url, client, topic, service):
    async def work(number: int, message: Message):
        if number == 0 and message.attempt == 1:
            raise ValueError
        calls.append(number)

    calls = []
    async with RedisPubSub(redis_url, retention=0.05) as bus:
        async with service(bus, work, redelivery=Backoff(1.3, 1.3)):
            for message in numbered(20, keys=2):
                await bus.publish(topic, message)
                await anyio.sleep(0.03)
            await drained(bus, topic, "g")
    assert by_key(calls, 2) == expected(20, 2)


async def test_atomic_replicas_store_each_output_once_and_in_order(bus, client, topic, service):
    async def relay(number: int):
        await anyio.sleep(0.001)
        return number

    options = {"publish_to": f"{topic}.out", "atomic": True, "concurrency": 8}
    async with service(bus, relay, **options), service(bus, relay, **options):
        await bus.publish(topic, *numbered(2000, keys=20))
        await drained(bus, topic, "g")
    stored = [int(fields[b"payload"]) for _, fields in await client.xrange(f"{topic}.out")]
    assert (len(stored), by_key(stored, 20)) == (2000, expected(2000, 20))


async def test_replicas_that_work_in_batches_keep_order_when_asked_to(bus, topic, service):
    calls = []

    async def store(numbers: list[int]):
        await anyio.sleep(0.002)
        calls.extend(numbers)

    def replica():
        return service(bus, in_batches(store, size=20, wait=0.01), order_by=lambda m: m.key)

    async with replica(), replica():
        await bus.publish(topic, *numbered(1500, keys=50))
        await drained(bus, topic, "g")
    assert (len(calls), by_key(calls, 50)) == (1500, expected(1500, 50))


async def test_a_full_redis_can_be_drained(own_redis, topic, service):
    async with RedisPubSub(own_redis.url) as bus, service(bus, noting(calls := [])) as router:
        router.handlers["h"].pause()
        await bus.publish(topic, *numbered(500, keys=5))
        redis.from_url(own_redis.url).config_set("maxmemory", 1)
        router.handlers["h"].resume()
        await drained(bus, topic, "g")
    assert by_key(calls, 5) == expected(500, 5)


def user_with(server, *rules):
    redis.from_url(server.url).execute_command("ACL SETUSER", "app", "on", ">pw", "+@all", *rules)
    return server.url.replace("://", "://app:pw@")


@pytest.mark.parametrize(
    ("rules", "group", "named"),
    [
        ("~TOPIC ~headrace:delayed:*", "g", "~headrace:keys:*"),
        ("~TOPIC ~headrace:keys:*", "g", "~headrace:delayed:*"),
        ("~TOPIC", None, "~headrace:delayed:*"),
        ("~TOPIC ~headrace:delayed:* %R~headrace:keys:*", "g", "~headrace:keys:*"),
        ("~* -@hash", "g", "HDEL"),
        ("~* -@sortedset", "g", "~headrace:keys:*"),
        ("~* -zmscore", "g", "ZMSCORE"),
        ("~* -xclaim", "g", "XCLAIM"),
        ("~* -@scripting", "g", "+@all"),
    ],
)
async def test_an_acl_that_would_cost_a_promise_fails_the_start(
    own_redis, topic, logs, rules, group, named
):
    bus = RedisPubSub(user_with(own_redis, *rules.replace("TOPIC", topic).split()))
    router = Router("test", bus)
    router.add_handler("h", noting([]), topic=topic, group=group)
    with pytest.raises(BrokerError, match=re.escape(named)) as caught:
        await router.run()
    assert caught.value.permanent


async def test_the_acl_that_the_manual_gives_is_enough(own_redis, topic, service, logs):
    url = user_with(own_redis, f"~{topic}", "~headrace:*", "-@dangerous")
    async with RedisPubSub(url, retention=60) as bus, service(bus, noting(calls := [])):
        await bus.publish(topic, *numbered(100, keys=2), Message("100", delay=0.01))
        await until(lambda: len(calls) == 101)
    assert [line for line in logs if line["log_level"] != "info"] == []


async def test_a_user_who_may_not_ask_the_time_is_refused_at_start(own_redis, service, logs):
    async with RedisPubSub(user_with(own_redis, "~*", "-time")) as bus:
        with pytest.raises(BrokerError, match="may not run TIME"):
            await service(bus, noting([])).run()


@pytest.mark.parametrize("while_running", [False, True])
async def test_unread_entries_that_another_program_trims_are_counted_once(
    redis_url, client, topic, service, logs, while_running
):
    async def trim():
        await bus.publish(topic, *numbered(100))
        await client.xtrim(topic, maxlen=30, approximate=False)

    async with RedisPubSub(redis_url, lease=0.4) as bus:
        async with service(bus, noting(calls := [])) as router:
            if while_running:
                router.handlers["h"].pause()
                await bus.publish(topic, Message("-1"))  # It ends the fetch that is under way.
                await until(lambda: router.handlers["h"].stats().received)
                await trim()
                await anyio.sleep(0.1)  # It then looks first. On Redis 8, a read hides the loss.
                router.handlers["h"].resume()
                await until(lambda: lines(logs, "before this group read"))
        if not while_running:
            await trim()
        async with service(bus, noting(calls)):
            await drained(bus, topic, "g")
    assert calls[-30:] == list(range(70, 100))
    assert [line["entries"] for line in lines(logs, "before this group read")] == [70]


async def test_a_restart_of_redis_is_not_taken_for_trimming(own_redis, topic, service, logs):
    async def has_no_lag():
        async with redis.asyncio.from_url(own_redis.url) as client:
            return (await client.xinfo_groups(topic))[0]["lag"] == 0

    async with RedisPubSub(own_redis.url, lease=1) as bus:
        await bus.publish(topic, *numbered(100))
        async with service(bus, noting([])):
            await drained(bus, topic, "g")
        with redis.Redis("127.0.0.1", own_redis.port) as client:
            client.xtrim(topic, maxlen=30, approximate=False)  # All of them have been read.
        own_redis.kill()
        await anyio.to_thread.run_sync(own_redis.start)
        async with service(bus, noting([])):
            await until(has_no_lag)
    assert not lines(logs, "before this group read")


async def test_a_message_that_was_trimmed_in_its_call_is_retried_in_its_place(
    redis_url, client, topic, service, logs
):
    async def work(number: int, message: Message):
        if number == 0 and message.attempt == 1:
            await client.xtrim(topic, maxlen=3, approximate=False)
            await bus.publish(topic, *numbered(2, 4, keys=1))
            raise ValueError
        calls.append(number)

    calls = []
    async with RedisPubSub(redis_url) as bus:
        await bus.publish(topic, *numbered(4, keys=1))
        async with service(bus, work, concurrency=4, redelivery=Backoff(1.2, 1.2, jitter=0)):
            await until(lambda: len(calls) == 6)
    assert calls == list(range(6))
