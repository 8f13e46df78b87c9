"""Schedules, spools and limits go on from what commit 2ba05db stored. See make_records.py."""

import shutil
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from headrace import Limited, Message, Router
from headrace.backend import Change, Limit, Limiter, link_store
from headrace.middlewares import Throttle
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from tests.released.scene import DECADES
from tests.support import RedisServer, or_skip
from tests.support.databases import connect
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.broker]

HERE = Path(__file__).parent


@pytest.fixture
def old_redis():
    with or_skip():
        server = RedisServer()
        shutil.copy(HERE / "records.rdb", server.directory / "dump.rdb")
        with server:
            yield server.url


@pytest.fixture(params=["redis", "sqlite", "postgres"])
def url(request):
    if (name := request.param) == "redis":
        return request.getfixturevalue("old_redis")
    with closing(connect(url := request.getfixturevalue(f"{name}_url"))) as connection:
        run = connection.executescript if name == "sqlite" else connection.execute
        run((HERE / f"records_{name}.sql").read_text())
    return url


async def test_a_schedule_goes_on_with_its_next_tick(url, logs):
    ticks = []

    async def note(tick: datetime):
        ticks.append(tick)

    router = Router("shop", bus := from_url(url))
    router.add_handler("h", note, topic="* * * * * *", subscriber=Cron(bus, missed="all"))
    last = [message async for batch in bus.history("ticks") for message in batch][-1].json(datetime)
    async with router:
        await until(lambda: len(ticks) >= 3)
    assert ticks[:3] == [last + timedelta(seconds=n) for n in (1, 2, 3)]


async def test_a_spool_remembers_its_uuids(url):
    async def is_new(uuid):
        change = Change(expect={uuid: None}, put={uuid: b""}, publish=[Message(uuid=uuid)])
        return await bus.write_records("headrace.telegram.v1:42", change)

    async with from_url(url) as bus:
        found = await bus.read_records("headrace.telegram.v1:42", ["42:7", "42:8"])
        assert found.values.keys() == {"42:7"}
        assert [await is_new("42:7"), await is_new("42:8")] == [False, True]


async def test_what_a_throttle_spent_stays_spent(old_redis):
    tokens = Throttle(10**9, DECADES, burst=10**9, redis=old_redis, name="tokens")
    with pytest.raises(Limited):
        await tokens.acquire(5 * 10**8, max_wait=0)
    await tokens.acquire(4 * 10**8, max_wait=0)


async def test_what_a_bot_spent_stays_spent(old_redis):
    async def send(*limits):
        await limiter.acquire("headrace:telegram-limits:v1:{42}", limits, max_wait=0)

    group, overall = Limit("group:-5", 2, DECADES, 2), Limit("all", 3, DECADES, 3)
    async with link_store("a bot", old_redis) as store:
        limiter = Limiter(store)
        with pytest.raises(Limited):
            await send(group, overall)
        await send(overall)
        with pytest.raises(Limited):
            await send(overall)
