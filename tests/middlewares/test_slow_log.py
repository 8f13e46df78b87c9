import threading
import time

import anyio
import pytest

from headrace.backend import PublisherWrapper
from headrace.middlewares import CorrelationId, SlowLog, stage
from tests.middlewares.functions import Flaky
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


async def in_a_task(message):
    for _ in range(2):
        with stage("db"), stage("query"):
            await anyio.sleep(0.02)
    await anyio.sleep(0.02)


def in_a_thread(message):
    with stage("db"), stage("query"):
        time.sleep(0.04)
    time.sleep(0.02)


@pytest.mark.parametrize("function", [in_a_task, in_a_thread])
async def test_a_slow_call_is_split_by_stage(service, logs, function):
    service.add(function, SlowLog(0.05))
    await service.run("first", "second")

    _, line = lines(logs, "slow call")
    assert line["handler"] == "work"
    assert line["stages"].keys() == {"db", "db/query"}
    assert line["stages"]["db"] >= line["stages"]["db/query"] >= 0.039
    assert line["unstaged"] >= 0.019
    assert line["seconds"] == pytest.approx(line["stages"]["db"] + line["unstaged"], abs=0.002)
    assert line["queued"] >= 0.059


@pytest.mark.parametrize(("threshold", "attempts"), [(0, [1, 2]), (3600, [])])
async def test_the_threshold_decides_and_not_the_outcome(service, logs, threshold, attempts):
    service.add(Flaky(1), SlowLog(threshold))
    await service.run("x")
    assert [line["attempt"] for line in lines(logs, "slow call")] == attempts


def test_a_stage_outside_any_call_does_nothing(logs):
    with stage("db"):
        pass
    assert not logs


async def test_a_call_that_hangs_is_reported_while_it_runs_and_less_and_less_often(service, logs):
    finish = anyio.Event()

    async def hang(message):
        with stage("cache"):
            pass
        with stage("db"), stage("lock"):
            await finish.wait()

    def reports():
        return [line for line in lines(logs, "call still running") if line["stage"] == "db/lock"]

    service.add(hang, CorrelationId(), SlowLog(0.05))
    async with service.router:
        await service.send("x")
        await until(lambda: len(reports()) >= 2)
        assert not lines(logs, "slow call")
        finish.set()
    first, second, *_ = reports()
    assert (first["handler"], first["correlation_id"]) == ("work", first["uuid"])
    assert first["counts"] == {"cache": 1}
    assert second["seconds"] >= 2 * first["seconds"] - 0.002
    assert len(lines(logs, "slow call")) == 1


async def test_a_call_that_blocks_the_loop_is_reported_too_and_no_thread_stays(service, logs):
    async def block(message):
        deadline = time.monotonic() + 30
        while not lines(logs, "call still running") and time.monotonic() < deadline:
            time.sleep(0.01)

    before = set(threading.enumerate())
    service.add(block, SlowLog(0.05))
    await service.run("x")
    assert lines(logs, "call still running")
    await until(lambda: not any("slow" in t.name for t in set(threading.enumerate()) - before))


async def test_a_slow_publish_makes_a_quick_call_slow(service, logs):
    class Slow(PublisherWrapper):
        async def publish(self, topic, *messages):
            await anyio.sleep(0.2)
            await super().publish(topic, *messages)

    async def answer(message):
        return "reply"

    service.add(answer, SlowLog(0.15), publisher=Slow(service.bus))
    await service.run("x")
    [line] = lines(logs, "slow call")
    assert line["publish"] >= 0.19
    assert line["seconds"] == pytest.approx(line["publish"] + line["unstaged"], abs=0.002)


async def test_many_queries_in_one_stage_are_counted(service, logs):
    async def one_by_one(message):
        for _ in range(50):
            with stage("db"):
                pass

    service.add(one_by_one, SlowLog(0))
    await service.run("x")
    assert [line["counts"] for line in lines(logs, "slow call")] == [{"db": 50}]
