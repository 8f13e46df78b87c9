"""A failover, a switchover, a restore or a clock step costs no message that was confirmed after."""

import time
from contextlib import AsyncExitStack

import anyio
import pytest

from headrace import BrokerError, Message, RetryLater, Router, consume
from headrace.backend import HandBack
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from tests.support import Proxy, or_skip
from tests.support.databases import backed_up, stored
from tests.support.messages import numbered, numbers
from tests.support.postgres_server import PostgresServer, PostgresStandby
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


@pytest.fixture
def pair():
    """A primary and its standby, and an address that leads to the primary."""
    with or_skip(), PostgresServer(fsync="off") as old, PostgresStandby(old, fsync="off") as new:
        with Proxy(old.port) as address:
            address.url = old.url.replace(f":{old.port}", f":{address.port}")
            yield old, new, address


class Shop:
    """Its calls for numbers under 100 wait for `gate`. The others fail until it `works`."""

    def __init__(self, bus, **options):
        self.started, self.done, self.heard, self.gate = [], [], [], anyio.Event()
        self.works = False
        self.router = Router("shop", bus, close_pubsubs=False)
        self.router.add_handler("h", self.work, topic="t", group="g", concurrency=8, **options)
        self.router.add_handler("all", self.hear, topic="t", group=None)

    async def work(self, number: int):
        self.started.append(number)
        if number < 100:
            await self.gate.wait()
        elif not self.works:
            raise RetryLater(0.05)
        self.done.append(number)

    async def hear(self, number: int):
        self.heard.append(number)

    async def lose_three(self, bus, go_back, keys):
        await bus.publish("t", *numbered(3, keys=keys))
        await until(lambda: len(self.started) == len(self.heard) == 3)
        await go_back()
        await bus.publish("t", *numbered(3, 100, keys=keys))
        await until(lambda: {100, 101, 102} <= {*self.started} & {*self.heard})
        self.gate.set()
        await anyio.sleep(0.2)  # for any ack that the old calls might send
        backlog = await bus.backlog("t", "g")
        assert backlog.waiting + backlog.pending == 3
        self.works = True
        await drained(bus, "t", "g")
        assert sorted(self.done) == self.heard[3:] == [100, 101, 102]


@pytest.mark.broker
async def test_a_failover_to_a_lagging_standby_loses_nothing_that_came_after(pair, logs):
    old, new, address = pair

    async def fail_over():
        old.kill()
        new.promote()
        address.lead_to(new.port)
        address.cut()

    async with from_url(address.url) as bus, (shop := Shop(bus)).router:
        new.catch_up()
        new.fall_behind()
        await shop.lose_three(bus, fail_over, keys=3)
    assert len(lines(logs, "went back in time")) == 2


@pytest.mark.parametrize("keys", [0, 3])
async def test_a_restored_backup_loses_nothing_that_came_after(bus, url, keys, logs):
    async with (shop := Shop(bus)).router:
        restore = backed_up(url)
        await shop.lose_three(bus, lambda: anyio.to_thread.run_sync(restore), keys)
    assert len(lines(logs, "went back in time")) == 2


async def test_a_backup_from_before_a_group_began_at_the_latest_skips_nothing(bus, url):
    await bus.publish("t", Message("-1"))
    restore = backed_up(url)
    await bus.publish("t", *numbered(5, -10))
    async with (shop := Shop(bus, start="latest")).router:
        await shop.lose_three(bus, lambda: anyio.to_thread.run_sync(restore), keys=3)


async def test_acks_that_a_restore_undoes_leave_no_message_stuck(bus, url):
    await bus.publish("t", *numbered(4, keys=2))
    async with bus.subscribe("t", group="g") as member:
        first = await member.fetch(4)
        restore = backed_up(url)
        await member.commit(first)
        restore()
        with anyio.fail_after(20):
            assert numbers(await member.fetch(4)) == [0, 1, 2, 3]


async def read_one_by_one(bus, reader, wanted):
    for number in wanted:
        await bus.publish("t", Message(str(number)))
        assert numbers(await reader.fetch(10)) == [number]


async def test_a_private_reader_repeats_nothing_that_the_backup_has(bus, url):
    async with bus.subscribe("t") as reader:
        await read_one_by_one(bus, reader, range(3))
        restore = backed_up(url)
        await read_one_by_one(bus, reader, range(3, 6))
        restore()
        await bus.publish("t", *numbered(3, 100))
        assert numbers(await reader.fetch(10)) == [100, 101, 102]


@on_postgres
async def test_a_lost_reply_does_not_hide_a_rewind(bus, url):
    with Proxy(port := int(bus.server_address.rpartition(":")[2])) as proxy:
        async with from_url(url.replace(f":{port}", f":{proxy.port}")) as shaky:
            async with shaky.subscribe("t", group="g") as member:
                restore = backed_up(url)
                await bus.publish("t", *numbered(2))
                old = await member.fetch(1)  # With more to fetch, no poll is sent.
                restore()
                await bus.publish("t", Message("100"))
                proxy.drop_reply_to(b"COMMIT\0")
                with pytest.raises(BrokerError):
                    await member.fetch(1)
                await member.commit(old)
                assert numbers(await member.fetch(1)) == [100]


@pytest.mark.broker
async def test_all_connections_leave_an_old_primary_that_stays_up(pair):
    old, new, address = pair
    seen = {"group": [], "private": [], "job": []}

    def note(name):
        async def handle(number: int):
            seen[name].append(number)

        return handle

    async with from_url(address.url) as bus:
        router, jobs = Router("shop", bus, close_pubsubs=False), JobQueue("q", bus)
        router.add_handler("group", note("group"), topic="t")
        router.add_handler("private", note("private"), topic="t", group=None)
        jobs.worker(router)(note("job"))
        async with router:
            old.make_read_only()
            new.catch_up()
            new.promote()
            address.lead_to(new.port)
            async with from_url(address.url) as other:
                await other.publish("t", *numbered(3))
                await JobQueue("q", other).submit(7)
            await until(lambda: seen == {"group": [0, 1, 2], "private": [0, 1, 2], "job": [7]})
            await bus.publish("t", Message("3"))
            assert await bus.written("t") == 4
            listeners = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
            await until(lambda: new.run(listeners) and not old.run(listeners))

    hosts = f"127.0.0.1:{old.port},127.0.0.1:{new.port}"
    in_query = f"host=127.0.0.1:{old.port}&host=127.0.0.1:{new.port}"
    for url in (f"postgresql://postgres@{hosts}", f"postgresql+psycopg://postgres@/?{in_query}"):
        async with from_url(url) as bus:
            await bus.publish("hosts", Message())
    async with from_url(new.url) as bus, from_url(f"{old.url}?target_session_attrs=any") as stale:
        assert (await bus.written("hosts"), await stale.written("hosts")) == (2, 0)


@pytest.fixture
def step_clock(url, query, monkeypatch):
    """Sets how far the database's clock is ahead. On Postgres, a function hides the true one."""
    if url.startswith("sqlite"):
        true_time = time.time
        return lambda seconds: monkeypatch.setattr(time, "time", lambda: true_time() + seconds)
    query("CREATE TABLE clock AS SELECT interval '0' AS lead")
    query(
        """CREATE FUNCTION public.statement_timestamp() RETURNS timestamptz STABLE
           RETURN pg_catalog.statement_timestamp() + (SELECT lead FROM clock)"""
    )
    monkeypatch.setenv("PGOPTIONS", "-c search_path=public,pg_catalog")
    return lambda seconds: query(f"UPDATE clock SET lead = '{seconds} s'")


@pytest.mark.parametrize("seconds", [60, 365 * 86400])
@pytest.mark.parametrize(
    ("url", "rival_joins"),
    [("sqlite", "before"), ("sqlite", "after"), ("postgres", "before")],
    indirect=["url"],
)
async def test_a_clock_that_steps_ahead_evicts_nobody(bus, step_clock, seconds, rival_joins):
    await bus.publish("t", Message("0"))
    async with bus.subscribe("t", group="g") as holder, AsyncExitStack() as stack:
        [held] = await holder.fetch(1)
        step_clock(seconds if rival_joins == "after" else 0)
        rival = await stack.enter_async_context(bus.subscribe("t", group="g"))
        step_clock(seconds)
        await bus.publish("t", Message("1"))
        assert numbers(await rival.fetch(10)) == [1]
        await holder.commit([held])
        assert not held.withdrawn


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_wait_that_began_under_a_wrong_clock_ends_in_time(bus, step_clock, key):
    await bus.publish("t", Message("0", key=key))
    async with bus.subscribe("t", group="g") as member:
        member.order_by(lambda message: message.key, lambda: 1)
        [held] = await member.fetch(1)
        step_clock(365 * 86400)
        await member.hand_back([HandBack(held, key, time.monotonic() + 0.2, 2, None)])
        step_clock(0)
        with anyio.fail_after(20):
            assert (await member.fetch(1))[0].attempt == 2


async def test_a_message_from_a_clock_that_ran_ahead_does_not_stop_retention(bus, query):
    await bus.publish("t", *numbered(3))
    query("UPDATE {}messages SET published_at = CASE position WHEN 2 THEN 4e9 ELSE 0 END")
    await bus.trim("t", 60)
    assert await stored(bus, "t") == []
    async with consume(bus, "t", group="g") as messages:
        await bus.publish("t", Message("3"))
        assert (await anext(messages)).payload == b"3"
