from time import monotonic

import anyio
import pytest

from headrace import Reject
from headrace.middlewares import CircuitBreaker, IgnoreErrors, PoisonQueue, Retry, Timeout
from tests.middlewares.functions import AT_ONCE, Flaky
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


async def test_while_it_is_open_messages_wait_without_spending_attempts(service):
    func = Flaky()
    handler = service.add(func, PoisonQueue("poison", max_attempts=1), CircuitBreaker(3, 3600))
    async with service.router:
        await service.send(*"abcdef")
        await until(lambda: handler.stats().nacked == 3)
    assert func.payloads == service.payloads("poison") == ["a", "b", "c"]


async def test_one_trial_at_a_time_until_one_succeeds(service, logs):
    starts, running = [], set()

    async def recovering(message):
        starts.append((monotonic(), len(running)))
        if len(starts) > 1:
            running.add(message)
            await anyio.sleep(0.01)
            running.remove(message)
        if len(starts) <= 3:
            raise ConnectionError

    service.add(recovering, CircuitBreaker(1, 0.03), concurrency=8)
    await service.run(*"abcdefgh")
    assert [others for _, others in starts[:4]] == [0, 0, 0, 0]
    assert starts[3][0] - starts[0][0] >= 0.09
    assert len(lines(logs, "circuit breaker open")) == 3
    assert len(lines(logs, "circuit breaker closed")) == 1


async def test_only_failures_in_a_row_open_it(service, logs):
    async def picky(text: str):
        if text != "good":
            raise Reject() if text == "rejected" else KeyError()

    service.add(picky, IgnoreErrors(Exception), CircuitBreaker(2, 3600))
    await service.run("bad", "good", "bad", "rejected", "rejected", "good")
    assert not lines(logs, "circuit breaker")


async def test_a_call_that_a_timeout_cancels_is_a_failure(service, logs):
    async def hang(message):
        await anyio.sleep_forever()

    service.add(hang, Timeout(0.01), CircuitBreaker(2, 3600))
    async with service.router:
        await service.send("x", "y")
        [line] = await until(lambda: lines(logs, "circuit breaker open"))
    assert line["failures"] == 2


async def test_one_bad_message_cannot_keep_it_open(service):
    async def picky(text: str):
        if text == "bad":
            raise KeyError

    handler = service.add(picky, CircuitBreaker(1, 0.01))
    async with service.router:
        await service.send("bad", "good", "good")
        await until(lambda: handler.stats().acked == 2)


@pytest.mark.parametrize(
    "outside", [(), (Retry(3, backoff=AT_ONCE),)], ids=["redelivered", "retry"]
)
async def test_one_messages_repeats_count_once(service, logs, outside):
    service.add(func := Flaky(20), *outside, CircuitBreaker())
    await service.run("bad")
    assert len(func.calls) == 21
    assert not lines(logs, "circuit breaker")


@pytest.mark.parametrize("on", [OSError, (OSError, EOFError), lambda error: "down" in str(error)])
async def test_only_the_errors_in_on_count(service, logs, on):
    async def picky(text: str):
        raise KeyError() if text == "bug" else ConnectionError("down")

    handler = service.add(picky, IgnoreErrors(Exception), CircuitBreaker(2, 3600, on=on))
    async with service.router:
        await service.settle("bug", "bug", "outage", "bug")
        assert not lines(logs, "circuit breaker open")
        await service.settle("outage")
    assert lines(logs, "circuit breaker open")
    assert handler.stats().acked == 5
