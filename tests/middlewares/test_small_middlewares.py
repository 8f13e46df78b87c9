import random

import anyio
import pytest

from headrace import RetryLater
from headrace.middlewares import Duplicator, Expire, IgnoreErrors, InstantAck, OnError, RandomFail
from tests.middlewares.functions import Flaky
from tests.support.waiting import drained, lines

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("max_age", "handled"), [(0.01, 0), (3600, 1)])
async def test_expire_drops_and_logs_only_what_is_too_old(service, logs, max_age, handled):
    service.add(func := Flaky(0), Expire(max_age))
    await service.send("x")
    await anyio.sleep(0.02)
    await service.run()
    assert len(func.calls) == handled
    assert len(lines(logs, "message expired")) == 1 - handled


@pytest.mark.parametrize(
    ("error", "types", "calls"),
    [
        (KeyError(), [OSError, LookupError], 1),
        (KeyError(), [OSError], 2),
        (RetryLater(0), [Exception], 2),
    ],
)
async def test_ignore_errors_acks_only_the_named_failures(service, error, types, calls):
    service.add(func := Flaky(1, error), IgnoreErrors(*types))
    await service.run("x")
    assert len(func.calls) == calls


async def test_instant_ack_commits_before_the_call_ends_and_never_repeats_it(service):
    calls = []

    async def fail_late(message):
        await drained(service.bus, "in", "app.work")
        calls.append(message)
        raise ValueError

    service.add(fail_late, InstantAck())
    await service.run("x")
    assert len(calls) == 1


@pytest.mark.parametrize(("error", "reports"), [(KeyError(), 2), (RetryLater(0), 0)])
async def test_on_error_hears_of_each_failure_and_changes_nothing(service, error, reports):
    heard = []

    async def report(message, error):
        heard.append(error)
        raise OSError("the error tracker is down")

    service.add(func := Flaky(2, error), OnError(report))
    await service.run("x")
    assert heard == [error] * reports
    assert len(func.calls) == 3


async def test_duplicator_publishes_twice_under_one_uuid(service):
    async def echo(payload: bytes):
        return payload

    service.add(echo, Duplicator())
    await service.run("x")
    first, second = service.bus.messages("out")
    assert (first.uuid, first.payload) == (second.uuid, second.payload)


async def test_random_fail_fails_its_share_and_loses_nothing(service):
    random.seed(1)
    handler = service.add(func := Flaky(0), RandomFail(0.2))
    await service.run(*["x"] * 1000)
    assert len(func.calls) == 1000
    assert 150 < handler.stats().nacked < 350
