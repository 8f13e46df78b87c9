import time

import anyio
import pytest

from headrace.middlewares import SlowLog, stage
from tests.middlewares.functions import Flaky
from tests.support.waiting import lines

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
