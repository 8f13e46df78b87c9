"""What the built-in stores promise beyond the conformance suite."""

import asyncio
import random
from contextlib import AsyncExitStack, closing

import anyio
import pytest

from headrace import ArgumentError, Message, Router
from headrace.backend import Change, link_store
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from headrace.pubsub.sql import _store
from tests.support.availability import or_skip
from tests.support.databases import connect
from tests.support.redis_cluster import client_of, redis_cluster
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def write_and_read(bus, count):
    spaces = [f"space {n}" for n in range(count)]
    change = Change(expect={"k": None}, put={"k": b"v"})
    assert all(await asyncio.gather(*(bus.write_records(space, change) for space in spaces)))
    found = await asyncio.gather(*map(bus.read_records, spaces))
    assert [each.values for each in found] == [{"k": b"v"}] * count


async def test_concurrent_calls_share_transactions(url, monkeypatch):
    async with from_url(url) as bus:
        started, start = [], bus._database.start
        monkeypatch.setattr(bus._database, "start", lambda *a: started.append(a) or start(*a))
        await write_and_read(bus, 500)
    assert 2 <= len(started) <= 6


async def test_concurrent_calls_share_scripts(own_redis):
    async with from_url(own_redis.url) as bus:
        await write_and_read(bus, 500)
    assert client_of(own_redis).info("commandstats")["cmdstat_evalsha"]["calls"] <= 15


async def test_clients_that_write_the_same_keys_in_any_order_lose_no_update(url):
    async def increment(bus, keys):
        while True:
            old = (await bus.read_records("s", keys)).values
            put = {key: old.get(key, b"") + b"x" for key in keys}
            if await bus.write_records("s", Change(expect={k: old.get(k) for k in keys}, put=put)):
                return

    rng = random.Random(1)
    async with AsyncExitStack() as stack:
        buses = [await stack.enter_async_context(from_url(url)) for _ in range(3)]
        await asyncio.gather(*(increment(bus, rng.sample("abcdefgh", 3)) for bus in buses * 10))
        assert sum(map(len, (await buses[0].read_records("s")).values.values())) == 90


async def test_rows_that_have_expired_or_were_only_looked_at_are_deleted(url, monkeypatch):
    async def has_one_row():
        await bus.write_records("s", Change(expect={"never": None}, put={"kept": b""}))
        return connection.execute(f"SELECT count(*) FROM {table}").fetchall() == [(1,)]

    monkeypatch.setattr(_store, "_SWEEP_INTERVAL", 0.01)
    table = "headrace_records" if url.startswith("sqlite") else "headrace.records"
    async with from_url(url) as bus:
        await bus.write_records("s", Change(put={str(n): b"" for n in range(100)}, ttl=0.01))
        with closing(connect(url)) as connection:
            await until(has_one_row)


async def test_a_busy_space_in_redis_drops_what_has_expired(own_redis):
    async with from_url(own_redis.url) as bus:
        for turn in range(20):
            records = {f"{turn} {n}": b"" for n in range(100)}
            await bus.write_records("s", Change(put={"kept": b""}, ttl=3600))
            await bus.write_records("s", Change(put=records, ttl=0.001))
            await anyio.sleep(0.002)
    client, name = client_of(own_redis), "headrace:store:v1:{s}:s"
    assert client.hlen(name) == client.zcard(f"{name}:index") < 300


def test_what_has_no_store_is_told_to_pass_one():
    link = link_store("Router", default=from_url("kafka://127.0.0.1:1"))
    assert not link
    with pytest.raises(ArgumentError, match=r"step\(\) needs a store.* give Router store="):
        link.get("step()")


@pytest.mark.broker
async def test_middlewares_and_schedules_work_on_a_redis_cluster(logs):
    calls = []

    async def note(message):
        calls.append(message.uuid)

    with or_skip(), redis_cluster() as nodes:
        router = Router("app", bus := from_url(nodes[0].url))
        limits = [Throttle(1000, store=bus), Throttle(5, key=lambda m: m.uuid, store=bus)]
        router.add_middleware(Deduplicate(store=bus), *limits)
        router.add_handler("h", note, topic="t", concurrency=20)
        router.add_handler("tick", note, topic="* * * * * *", subscriber=Cron(bus))
        await bus.publish("t", *(Message(uuid=str(n % 20)) for n in range(60)))
        async with router:
            await drained(bus, "t", "app.h")
            await until(lambda: len(calls) > 20)
    assert sorted(map(int, filter(str.isdigit, calls))) == list(range(20))
