"""What a router promises across restarts, on every backend that has groups."""

import anyio
import pytest

from headrace import Router
from headrace.pubsub import from_url
from tests.support.messages import numbered
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
async def bus(request):
    kind = request.param
    url = "memory://" if kind == "memory" else request.getfixturevalue(f"{kind}_url")
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def service(bus, topic):
    def make(func, **options):
        router = Router(topic, bus, close_pubsubs=False)
        router.add_handler("h", func, topic=topic, **options)
        return router

    return make


def collecting(seen):
    async def collect(number: int):
        seen.append(number)

    return collect


async def test_after_a_close_the_next_router_gets_only_the_queued_ones(bus, topic, service):
    started, finish, rest = [], anyio.Event(), []

    async def slow(number: int):
        started.append(number)
        await finish.wait()

    await bus.publish(topic, *numbered(9))
    async with service(slow, concurrency=3) as router:
        await until(lambda: len(started) == 3)
        router.handlers["h"].stop()
        finish.set()
    async with service(collecting(rest)):
        await drained(bus, topic, f"{topic}.h")
    assert sorted(started + rest) == list(range(9))
    assert len(started) == 3


async def test_a_stop_in_mid_batch_leaves_the_rest_in_order(bus, topic, service):
    seen = []

    async def stop_after_six(number: int):
        seen.append(number)
        if len(seen) == 6:
            await first.close()

    await bus.publish(topic, *numbered(200, keys=1))
    await (first := service(stop_after_six)).run()
    assert len(seen) == 6
    async with service(collecting(seen)):
        await drained(bus, topic, f"{topic}.h")
    assert seen == list(range(200))


async def test_history_is_read_once_and_a_restart_replays_none(bus, topic, service, logs):
    seen = []
    await bus.publish(topic, *numbered(5, keys=1))
    for start in (5, 10):
        async with service(collecting(seen)):
            await bus.publish(topic, *numbered(5, start, keys=1))
            await drained(bus, topic, f"{topic}.h")
    assert seen == list(range(15))
    assert len(lines(logs, "history")) == 1


async def test_stopping_one_handler_and_adding_a_third_never_interrupts_another(
    bus, topic, service
):
    steady, late = [], []
    router = service(collecting(steady))
    leaving = router.add_handler("leaving", collecting([]), topic=topic)
    async with router:
        await bus.publish(topic, *numbered(100, keys=1))
        leaving.stop()
        await leaving.wait_stopped()
        await bus.publish(topic, *numbered(100, 100, keys=1))
        router.add_handler("late", collecting(late), topic=topic)
        await router.run_handlers()
        await until(lambda: len(steady) == len(late) == 200)
    assert steady == late == list(range(200))


async def test_replicas_share_a_group_and_a_broadcast_reaches_each(bus, topic, service):
    shared, broadcasts = [], ([], [])
    replicas = [service(collecting(shared)) for _ in broadcasts]
    for replica, seen in zip(replicas, broadcasts, strict=True):
        handler = replica.add_handler("all", collecting(seen), topic=topic, group=None)
    async with replicas[0], replicas[1]:
        await bus.publish(topic, *numbered(100))
        await until(lambda: all(len(seen) == 100 for seen in (shared, *broadcasts)))
        assert await handler.backlog() is None
    assert sorted(shared) == list(range(100))
