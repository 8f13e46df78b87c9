"""Schedules."""

import subprocess
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from zoneinfo import ZoneInfo

import anyio
import pytest

from headrace import ArgumentError, ArgumentTypeError, Backoff, Message, Router
from headrace.backend import derived_uuid
from headrace.middlewares import PoisonQueue
from headrace.pubsub import cron as cron_module
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

EVERY_SECOND = "* * * * * *"
SECOND, HOUR, DAY = timedelta(seconds=1), timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def ticking(topic):
    """Makes a router whose `ticks` lists what it has handled."""

    def make(cron, expression, ticks=None, **options):
        async def note(tick: datetime):
            router.ticks.append(tick)

        router = Router(topic, close_pubsubs=False)
        router.ticks = [] if ticks is None else ticks
        router.add_handler("h", note, topic=expression, subscriber=cron, **options)
        return router

    return make


async def advance_to(bus, time):
    await bus.publish("clock", Message())
    await bus.advance(time.timestamp() - bus.messages("clock")[-1].published_at)


def next_year(month, day, hour=0):
    return datetime(datetime.now(UTC).year + 1, month, day, hour, tzinfo=UTC)


def steps(ticks):
    return {later - earlier for earlier, later in pairwise(ticks)}


@pytest.mark.parametrize(
    "expression",
    ["", "nightly", "61 * * * *", "0 0 30 2 *", "* * * *", "@reboot", "60 * * * * *", " "],
)
async def test_a_bad_expression_fails_when_the_handler_is_added(memory, ticking, expression):
    with pytest.raises(ArgumentError, match=r"no schedule|empty"):
        ticking(Cron(memory), expression)


async def test_bad_arguments_are_refused(memory):
    for zone in ("Mars/Olympus", "../etc", "Europe", "\0"):
        with pytest.raises(ArgumentError, match="tz must name a zone"):
            Cron(memory, tz=zone)
    with pytest.raises(ArgumentError, match="missed"):
        Cron(memory, missed="some")
    with pytest.raises(ArgumentTypeError, match="cannot keep a schedule"):
        Cron(from_url("kafka://127.0.0.1:1"))


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
@pytest.mark.parametrize(("seconds", "hour"), [("", 1), ("", 2), ("0", 2), ("45", 1), ("45", 2)])
async def test_a_daily_tick_comes_once_a_day_over_both_changes_of_the_clocks(
    memory, ticking, zone, seconds, hour
):
    await advance_to(memory, next_year(3, 1, 12))
    async with ticking(Cron(memory, tz=zone), f"{seconds} 30 {hour} * * *") as router:
        await memory.advance(260 * DAY)
        await memory.join()
    assert (len(router.ticks), steps([tick.date() for tick in router.ticks])) == (260, {DAY})
    assert all(t.utcoffset() == t.astimezone(ZoneInfo(zone)).utcoffset() for t in router.ticks)
    assert sum((tick.hour, tick.minute) != (hour, 30) for tick in router.ticks) == hour - 1


async def test_a_frequent_tick_keeps_its_pace_through_the_repeated_hour(memory, ticking):
    await advance_to(memory, next_year(10, 24))
    async with ticking(Cron(memory, tz="Europe/Berlin"), "*/20 * * * *") as router:
        await memory.advance(9 * DAY)
        await memory.join()
    assert steps(router.ticks) == {HOUR / 3}


@pytest.mark.parametrize(
    ("missed", "hours"), [("latest", [1, 4, 5]), ("all", [1, 2, 3, 4, 5]), ("none", [1, 5])]
)
async def test_missed_says_what_becomes_of_the_ticks_of_an_outage(memory, ticking, missed, hours):
    ticks, cron = [], Cron(memory, missed=missed)
    await advance_to(memory, next_year(6, 1) + HOUR / 2)
    async with ticking(cron, "0 * * * *", ticks):
        await memory.advance(HOUR)
    await memory.advance(3 * HOUR)
    async with ticking(cron, "0 * * * *", ticks):
        await memory.advance(HOUR)
        await memory.join()
    assert [tick.hour for tick in ticks] == hours


async def test_a_year_of_missed_seconds_is_one_tick(memory, ticking):
    async with ticking(Cron(memory), EVERY_SECOND):
        await memory.join()
    await memory.advance(365 * DAY)
    async with ticking(Cron(memory), EVERY_SECOND) as router:
        await memory.join()
    assert abs(router.ticks[0] - datetime.now(UTC) - 365 * DAY) < 10 * SECOND


async def test_a_failing_tick_is_retried_and_poisoned_and_the_schedule_goes_on(memory):
    calls = []

    async def work(tick: datetime, message: Message):
        assert message.key is None  # or all its outputs would be handled one at a time
        calls.append((tick.hour, message.attempt))
        if tick.hour == 1:
            raise ValueError

    router = Router("app", memory)
    router.add_middleware(PoisonQueue("poison", max_attempts=2))
    slowly = Backoff(9000, 9000, jitter=0)
    router.add_handler("h", work, topic="0 * * * *", subscriber=Cron(memory), redelivery=slowly)
    await advance_to(memory, next_year(6, 1) + HOUR / 2)
    async with router:
        await memory.advance(4 * HOUR)
        await memory.join()
    assert calls == [(1, 1), (1, 2), (3, 1), (4, 1)]


@pytest.mark.slow
async def test_a_group_gets_each_tick_once_and_a_private_reader_gets_its_own(bus, ticking):
    ticks, began, cron = [], datetime.now(UTC), Cron(bus, missed="all")
    async with AsyncExitStack() as stack:
        alone = [ticking(cron, EVERY_SECOND, group=None) for _ in range(2)]
        for router in [*alone, *(ticking(cron, EVERY_SECOND, ticks) for _ in range(3))]:
            await stack.enter_async_context(router)
        await until(lambda: min(len(ticks), *(len(router.ticks) for router in alone)) >= 3)
    assert began < ticks[0] <= datetime.now(UTC)
    assert steps(ticks) == steps(alone[0].ticks) == steps(alone[1].ticks) == {SECOND}


@pytest.mark.slow
async def test_a_slow_tick_does_not_overlap_the_next(bus, topic):
    spans = []

    async def work(tick: datetime):
        spans.append("begin")
        await anyio.sleep(1.5)
        spans.append("end")

    def replica():
        router = Router(topic, Cron(bus), close_pubsubs=False)
        router.add_handler("h", work, topic=EVERY_SECOND, concurrency=4, order_by=None)
        return router

    async with replica(), replica():
        await until(lambda: len(spans) >= 4)
    assert spans[:4] == ["begin", "end"] * 2


@pytest.mark.slow
async def test_no_tick_is_skipped_or_stored_twice_when_replicas_are_killed(url, bus, topic):
    if url == "memory://":
        pytest.skip("memory has one process")

    def start():
        return subprocess.Popen([sys.executable, "-m", "tests.support.ticker", url, topic])

    async def stored():
        return [m.json(datetime) async for batch in bus.history(topic) for m in batch]

    async def has_stored(count):
        async def reached():
            return len(await stored()) >= count

        await until(reached, 60)

    replicas = [start() for _ in range(3)]
    try:
        for count in range(1, 9):
            await has_stored(count)
            await anyio.sleep(count * 0.13)  # to land in a call, or between two
            for index in range(3) if count == 4 else [count % 3]:
                replicas[index].kill()
                replicas[index].wait()
                replicas[index] = start()
        await has_stored(len(await stored()) + 2)
    finally:
        for replica in replicas:
            replica.kill()
            replica.wait()
    assert steps(await stored()) == {SECOND}


@pytest.mark.slow
async def test_a_stray_message_in_its_topic_does_not_stop_a_schedule(bus, ticking, topic, logs):
    async with ticking(Cron(bus, missed="all"), EVERY_SECOND) as router:
        [stored_in] = [name for name in await bus.topics() if topic in name]
        await bus.publish(stored_in, Message("run now"), Message.of(next_year(1, 1)))
        await until(lambda: len(router.ticks) >= 2, 8)
    assert (steps(router.ticks), len(lines(logs, "no tick"))) == ({SECOND}, 2)


async def test_a_zone_that_replicas_could_name_differently_is_refused(memory):
    class Local(tzinfo):
        def utcoffset(self, _):
            return HOUR

    with pytest.raises(ArgumentTypeError, match="tz must name a zone"):
        Cron(memory, tz=Local())
    assert [Cron(memory, tz=zone).tz for zone in (UTC, ZoneInfo("Asia/Tokyo"))] == [
        UTC,
        ZoneInfo("Asia/Tokyo"),
    ]


@pytest.mark.slow
async def test_a_schedule_whose_tick_is_deleted_says_so_and_goes_on(
    bus, ticking, topic, logs, monkeypatch
):
    async def cancel_next():
        following = (datetime.now(UTC) + SECOND).replace(microsecond=0)
        uuid = derived_uuid(f"{stored_in}\0{following.isoformat()}")
        return await bus.cancel_delayed(stored_in, uuid)

    monkeypatch.setattr(cron_module, "_REPAIR_INTERVAL", 0.05)
    async with ticking(Cron(bus, missed="all"), EVERY_SECOND) as router:
        [stored_in] = [name for name in await bus.topics() if topic in name]
        await until(lambda: len(router.ticks) >= 2)
        assert lines(logs, "was deleted") == []
        await until(cancel_next)
        count = len(router.ticks)
        await until(lambda: len(router.ticks) >= count + 2)
    assert lines(logs, "next tick was deleted")
    assert min(steps(router.ticks)) == SECOND


@pytest.mark.parametrize(
    ("expression", "plain"),
    [
        ("@daily", "0 0 * * *"),
        ("@Weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("0 9 * * sat-sun", "0 9 * * 6,0"),
        ("0 9 * * FRI-Mon,wed", "0 9 * * 5,6,0,1,3"),
        ("0 0 9 * * 1-0/2", "0 9 * * 1,3,5,7"),
    ],
)
async def test_what_a_crontab_accepts_ticks_as_its_plain_form(memory, ticking, expression, plain):
    one = ticking(Cron(memory), expression, group="one")
    other = ticking(Cron(memory), plain, group="other")
    async with one, other:
        await memory.advance(32 * DAY)
        await memory.join()
    assert one.ticks == other.ticks != []


@pytest.mark.parametrize("missed", ["all", "latest"])
@pytest.mark.parametrize(
    ("between", "zone"), [("30 * * * *", "UTC"), ("0 0 1 1 *", "UTC"), ("0 * * * *", "Asia/Tokyo")]
)
async def test_a_schedule_that_is_rolled_back_to_starts_from_now(
    memory, ticking, missed, between, zone
):
    await advance_to(memory, next_year(6, 1) + HOUR / 4)
    for expression, tz in [("0 * * * *", "UTC"), (between, zone), ("0 * * * *", "UTC")]:
        async with ticking(Cron(memory, tz=tz, missed=missed), expression) as router:
            await memory.advance(3 * HOUR)
            await memory.join()
    assert [tick.hour for tick in router.ticks] == [7, 8, 9]


@pytest.mark.parametrize(
    ("expression", "missed", "count"),
    [("0 * * * *", "latest", 4), ("0 * * * *", "none", 5), ("5,50 0 * * * *", "latest", 9)],
)
async def test_skipped_ticks_are_counted_in_one_line(
    memory, ticking, logs, expression, missed, count
):
    await advance_to(memory, next_year(6, 1) + HOUR / 2)
    for _ in range(2):
        async with ticking(Cron(memory, missed=missed), expression):
            await memory.join()
        await memory.advance(5 * HOUR)
    assert [line["count"] for line in lines(logs, "skipped ticks")] == [count]


@pytest.mark.parametrize("missed", ["latest", "none", "all"])
@pytest.mark.parametrize("step", [365 * DAY, HOUR])
async def test_ticks_resume_after_the_clock_was_ahead_for_a_moment(
    memory, ticking, logs, monkeypatch, missed, step
):
    monkeypatch.setattr(cron_module, "_REPAIR_INTERVAL", 0.05)
    async with ticking(Cron(memory, missed=missed), "*/10 * * * *") as router:
        memory._clock.skipped = step.total_seconds()
        [stored_in] = await memory.topics()

        async def has_run_ahead():
            waiting = await memory.list_delayed(stored_in)
            return len(router.ticks) > 5 or (
                waiting and waiting[0].deliver_at > datetime.now(UTC) + HOUR / 2
            )

        await until(has_run_ahead)
        memory._clock.skipped = 0
        await until(lambda: lines(logs, "clock went back"))
        await memory.join()
        await anyio.sleep(0.2)
        router.ticks.clear()
        await memory.advance(HOUR / 2)
        await memory.join()
    assert (len(router.ticks), steps(router.ticks)) == (3, {HOUR / 6})
    assert await memory.count_delayed(stored_in) == 1
