"""Which job starts next: priorities, owners, keys and delays, on every store."""

import time
from collections import Counter
from datetime import timedelta

import anyio
import pytest

from headrace import HeadraceError
from headrace.middlewares import Throttle
from tests.jobs.workers import all_announced, all_ended, reaches, workers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def order_of(bus, jobs, topic):
    """Runs the queued jobs, whose ids are their requests, and holds them to their positions."""
    started = []
    line = sorted(await jobs.list(state="queued"), key=lambda status: status.position)
    assert [status.position for status in line] == list(range(len(line)))

    async def work(name: str):
        started.append(name)

    async with workers(bus, topic, work, concurrency=1):
        await all_ended(jobs)
    assert started == [status.id for status in line]
    return " ".join(started)


async def submit(jobs, names, **options):
    for name in names.split():
        await jobs.submit(name, job_id=name, **options)


async def submit_many(jobs, count, **options):
    async with anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(lambda n=number: jobs.submit([options["owner"], n], **options))


async def test_a_higher_priority_starts_first(bus, jobs, topic):
    for name, priority in [("low", -1), ("a", 0), ("top", 10**6), ("b", 0), ("high", 1)]:
        await submit(jobs, name, priority=priority)
    assert await order_of(bus, jobs, topic) == "top high a b low"


async def test_within_a_priority_owners_take_turns(bus, jobs, topic):
    await submit(jobs, "a1 a2 a3", owner="a")
    await submit(jobs, "b1 b2", owner=7)
    await submit(jobs, "n1 n2")
    await submit(jobs, "paid1 paid2", owner="a", priority=1)
    assert await order_of(bus, jobs, topic) == "paid1 paid2 a1 b1 n1 a2 b2 n2 a3"


async def test_a_key_outranks_priorities_and_owners(bus, jobs, topic):
    await submit(jobs, "a1", owner="a")
    await submit(jobs, "a2", owner="a", key="k")
    await submit(jobs, "urgent", owner="b", key="k", priority=9)
    await submit(jobs, "paid", priority=1)
    assert await order_of(bus, jobs, topic) == "paid a1 a2 urgent"


@pytest.mark.parametrize("count", [1, 3])
async def test_after_one_users_500_jobs_anothers_is_next(bus, jobs, topic, count):
    started, finish = [], anyio.Semaphore(0)

    async def work(request: tuple[str, int]):
        started.append(request[0])
        await finish.acquire()

    await submit_many(jobs, 500, owner="greedy")
    async with workers(bus, topic, work, count, concurrency=2):
        for _ in range(10):
            finish.release()
        await until(lambda: len(started) == 10 + 2 * count)
        modest = await jobs.submit(["modest", 0], owner="modest")
        position = (await jobs.status(modest)).position
        finish.release()
        await until(lambda: len(started) == 11 + 2 * count)
        next_owner = started[-1]
        for _ in range(500):
            finish.release()
    assert (position, next_owner) == (0, "modest")


async def test_max_per_owner_holds_over_all_workers_and_leaves_room_for_others(bus, jobs, topic):
    running, most, ran, finish = Counter(), Counter(), [], anyio.Event()

    async def work(request: tuple[str | None, int]):
        running[owner := request[0]] += 1
        most[owner] = max(most[owner], running[owner])
        await finish.wait()
        await anyio.sleep(0.005)
        running[owner] -= 1
        ran.append(request)

    async with workers(bus, topic, work, 3, concurrency=4, max_per_owner=2):
        for owner, count in [("a", 20), ("b", 10), (None, 5)]:
            await submit_many(jobs, count, owner=owner)
        await until(lambda: running.total() >= 9)
        finish.set()
        await all_ended(jobs)
    assert (most, len(ran), len(set(ran))) == ({"a": 2, "b": 2, None: 5}, 35, 35)


async def test_a_keys_jobs_run_one_at_a_time_in_order_over_all_workers(bus, jobs, topic):
    events = {key: [] for key in "xyz"}

    async def work(request: tuple[str, int]):
        for _ in range(2):
            events[request[0]].append(request[1])
            await anyio.sleep(0.002)

    async with workers(bus, topic, work, 3):
        for n in range(10):
            for key in events:
                await jobs.submit([key, n], key=key, priority=n % 3, owner=n % 2)
        await all_ended(jobs)
    assert list(events.values()) == [sorted([*range(10)] * 2)] * 3


async def test_a_delayed_job_runs_once_when_it_is_due_and_holds_up_nothing(bus, jobs, topic):
    started = []

    async def work(name: str):
        started.append((name, time.monotonic()))

    far = await jobs.submit("far", delay=timedelta(days=30), key="k", priority=1)
    async with workers(bus, topic, work, 2):
        await jobs.result(await jobs.submit("now", key="k"))
        submitted = time.monotonic()
        await jobs.result(await jobs.submit("soon", delay=0.3, key="k"))
        await all_announced(bus, jobs)
    assert [name for name, _ in started] == ["now", "soon"]
    assert started[1][1] - submitted > 0.29
    status = await jobs.status(far)
    assert (status.state, status.position, (await jobs.stats()).queued) == ("queued", None, 0)
    assert status.eta == pytest.approx(30 * 86400, abs=600)
    assert await jobs.cancel(far)


async def test_ttl_counts_from_the_end_of_the_delay(jobs):
    far, near = [await jobs.submit(None, delay=delay, ttl=0.01) for delay in (600, 0.05)]
    assert [status.state async for status in jobs.watch(near)][-1] == "expired"
    assert (await jobs.status(far)).state == "queued"


async def test_the_estimate_follows_the_true_order(bus, jobs, topic):
    async with workers(bus, topic, lambda _: time.sleep(0.02)):
        await jobs.result(await jobs.submit(None))
    await submit(jobs, "a1 a2", owner="a")
    await submit(jobs, "b1", owner="b")
    await submit(jobs, "paid", priority=1)
    etas = [(await jobs.status(name)).eta for name in ("paid", "a1", "b1", "a2")]
    assert etas[0] > 0.015
    assert etas == pytest.approx([n * etas[0] for n in (1, 2, 3, 4)])


async def test_cancelled_and_expired_jobs_cost_no_rate_limit(bus, jobs, topic):
    for _ in range(15):
        await jobs.cancel(await jobs.submit("cancelled"))
        expired = await jobs.submit("expired", ttl=0.001)
    await reaches(jobs, expired, "expired")
    live = await jobs.submit("live")
    async with workers(
        bus, topic, lambda request: request, concurrency=1, middlewares=[Throttle(1, 3600)]
    ):
        await reaches(jobs, live, "done")
        await all_announced(bus, jobs)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_job_that_ends_while_it_waits_in_middleware_frees_its_worker(
    bus, jobs, topic, ending
):
    entered = []

    def gate(call):
        async def gated(message):
            entered.append(message.json())
            await anyio.sleep(600 if entered[-1] == "stuck" else 0)
            return await call(message)

        return gated

    async with workers(bus, topic, lambda request: request, concurrency=1, middlewares=[gate]):
        stuck = await jobs.submit("stuck", ttl=1 if ending == "expired" else None)
        live = await jobs.submit("live")
        if ending == "cancelled":
            await until(lambda: entered)
            await jobs.cancel(stuck)
        await reaches(jobs, live, "done")
        await all_announced(bus, jobs)
    status = await jobs.status(stuck)
    assert (status.state, status.attempts) == (ending, 0)


@pytest.mark.parametrize("bus", ["memory"], indirect=True)
async def test_wrong_options_are_named(jobs, router):
    wrong = [("priority", 10**6 + 1), ("priority", 0.5), ("owner", ""), ("owner", True)]
    for name, value in [*wrong, ("delay", -1), ("delay", "1h")]:
        with pytest.raises(HeadraceError, match=name):
            await jobs.submit(None, **{name: value})
    for name, value in [("max_per_owner", 0), ("backoff", 5)]:
        with pytest.raises(HeadraceError, match=name):
            jobs.worker(router, **{name: value})
    for name, value in [("state", "finished"), ("limit", 0)]:
        with pytest.raises(HeadraceError, match=name):
            await jobs.list(**{name: value})
    assert await jobs.list() == []
