import anyio
import pytest

from headrace import Backoff, Reject, RetryLater
from headrace.middlewares import InstantAck, Retry
from tests.middlewares.functions import AT_ONCE, Flaky
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_it_calls_again_with_the_same_message_and_spends_no_attempt(service):
    func, errors = Flaky(2), []
    retry = Retry(2, backoff=AT_ONCE, on_retry=lambda message, error: errors.append(type(error)))
    handler = service.add(func, retry)
    await service.run("x")
    assert func.calls == [func.calls[0]] * 3
    assert errors == [ConnectionError] * 2
    assert handler.stats().nacked == 0


async def test_when_retries_run_out_the_message_is_redelivered(service):
    func = Flaky(3)
    service.add(func, Retry(1, backoff=AT_ONCE))
    await service.run("x")
    assert [message.attempt for message in func.calls] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (Reject(), {}),
        (RetryLater(0), {}),
        (KeyError(), {"on": OSError}),
        (KeyError(), {"on": lambda error: False}),
        (KeyError(), {"backoff": Backoff(60, 60), "max_elapsed": 1}),
    ],
)
async def test_some_failures_pass_through(service, error, options):
    handler = service.add(Flaky(1, error), Retry(**options))
    async with service.router:
        await service.send("x")
        await until(lambda: handler.stats().acked)
    assert handler.stats().nacked == 1


async def test_a_call_that_acked_is_not_repeated(service):
    calls = []

    async def hasty(message):
        calls.append(message.ack())
        raise ValueError

    service.add(hasty, Retry(backoff=AT_ONCE))
    await service.run("x")
    assert len(calls) == 1


async def test_it_retries_inside_instant_ack(service):
    func = Flaky(2)
    service.add(func, InstantAck(), Retry(backoff=AT_ONCE))
    async with service.router:
        await service.send("x")
        await until(lambda: len(func.calls) == 3)


async def test_a_close_does_not_wait_for_the_back_off(service):
    waiting = anyio.Event()
    retry = Retry(backoff=Backoff(3600, 3600), on_retry=lambda *_: waiting.set())
    handler = service.add(Flaky(), retry)
    async with service.router:
        await service.send("x")
        await waiting.wait()
    assert handler.stats().acked == 0
