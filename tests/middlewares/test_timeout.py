import time

import anyio
import pytest

from headrace import HeadraceError
from headrace.middlewares import Timeout

pytestmark = pytest.mark.anyio


async def test_a_call_that_hangs_is_cancelled_and_comes_back(service):
    late, errors = [], []

    async def hang_once(message):
        if message.attempt == 1:
            await anyio.sleep_forever()
        errors.append(message.last_error)
        return "done"

    service.add(hang_once, Timeout(0.01, on_timeout=late.append))
    await service.run("x")
    assert [message.payload for message in late] == [b"x"]
    assert isinstance(errors[0], TimeoutError)
    assert isinstance(errors[0], HeadraceError)
    assert service.payloads("out") == ["done"]


async def test_a_thread_that_timed_out_never_overlaps_its_next_attempt(service):
    events = []

    def slow_once(message):
        events.append("begin")
        if message.attempt == 1:
            time.sleep(0.5)
        events.append("end")

    handler = service.add(slow_once, Timeout(0.25), concurrency=2)
    await service.run("x")
    assert handler.stats().nacked
    assert events == ["begin", "end"] * (len(events) // 2)
