"""Delays and ticks go by the broker's clock, whatever the zones and the other clocks say."""

import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import anyio
import pytest
import redis

from headrace import Message, Router
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from headrace.pubsub.redis import RedisPubSub, _mover
from headrace.pubsub.redis._names import delay_keys
from tests.support.databases import connect
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

MINUTE = timedelta(minutes=1)


async def test_a_redis_reader_that_misses_its_wake_up_still_delivers(
    redis_url, topic, reader, monkeypatch, logs
):
    monkeypatch.setattr(_mover, "_LONGEST_SLEEP", 0.5)
    with redis.from_url(redis_url) as server:
        # As if the server's clock had been set back since the last wake-up.
        server.xadd(delay_keys(topic)[3], {"": ""}, id=f"{int((time.time() + 3600) * 1e6)}-0")
    async with RedisPubSub(redis_url) as bus, reader(bus) as router:
        await anyio.sleep(0.2)
        await bus.publish(topic, Message(delay=0.1))
        await until(lambda: router.got, 8)


@pytest.fixture
def far_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "XYZ+11")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("url", "error"),
    # SQLite has no clock but its clients'.
    [("redis", -3600), ("redis", 3600), ("postgres", -3600), ("postgres", 3600), ("sqlite", 0)],
    indirect=["url"],
)
async def test_messages_and_ticks_come_when_due(url, error, topic, far_zone, monkeypatch, logs):
    if url.startswith("postgres"):
        with closing(connect(url)) as admin:
            admin.execute(f"ALTER DATABASE {admin.info.dbname} SET timezone = 'Asia/Kathmandu'")
    right_time, came, ticks = time.time, {}, []
    monkeypatch.setattr(time, "time", lambda: right_time() + error)

    async def note(message: Message):
        came[int(message.payload)] = right_time()

    async def tick(at: datetime):
        ticks.append(right_time() - at.timestamp())

    async with from_url(url) as bus:
        router = Router(topic, bus, close_pubsubs=False)
        router.add_handler("note", note, topic=topic)
        router.add_handler("tick", tick, topic="* * * * * *", subscriber=Cron(bus))
        async with router:
            due = right_time() + 1
            at = datetime.fromtimestamp(due, UTC)
            await bus.publish(topic, Message("0", delay=1), Message("1", deliver_at=at))
            await bus.publish(topic, Message("2", delay=600), Message("3", deliver_at=at + MINUTE))
            if not url.startswith("redis"):
                with closing(connect(url)) as connection:
                    connection.execute("BEGIN")
                    await bus.publish_in(connection, topic, Message("4", delay=1))
                    connection.execute("COMMIT")
            expected = {0, 1} if url.startswith("redis") else {0, 1, 4}
            await until(lambda: came.keys() >= expected and ticks)
        assert (set(came), await bus.count_delayed(topic)) == (expected, 2)
    assert min(came.values()) >= due
    assert all(0 <= lateness < 20 for lateness in ticks)


async def test_ticks_resume_on_sqlite_after_the_clock_was_a_year_ahead(
    sqlite_url, monkeypatch, logs
):
    right_time, error, ticks = time.time, 0, []
    monkeypatch.setattr(time, "time", lambda: right_time() + error)
    monkeypatch.setattr("headrace.pubsub.cron._REPAIR_INTERVAL", 0.1)

    async def tick(at: datetime):
        ticks.append(at.timestamp() - right_time())

    router = Router("app", bus := from_url(sqlite_url))
    router.add_handler("tick", tick, topic="* * * * * *", subscriber=Cron(bus))
    async with router:
        error = 365 * 86400
        await until(lambda: sum(ahead > 3600 for ahead in ticks) >= 2)
        error = 0
        await until(lambda: max(ticks[-2:]) < 3600)
