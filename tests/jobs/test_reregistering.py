import pytest

from headrace import Router
from headrace.jobs import JobQueue
from headrace.pubsub import from_url

pytestmark = pytest.mark.anyio


async def double(number: int) -> int:
    return 2 * number


@pytest.mark.parametrize("backend", ["memory", "redis"])
async def test_a_worker_can_be_stopped_and_registered_again(backend, request, topic, logs):
    bus = from_url("memory://" if backend == "memory" else request.getfixturevalue("redis_url"))
    async with Router("test", bus, close_when_idle=False) as router, JobQueue(topic, bus) as jobs:
        for number in range(3):
            jobs.worker(router)(double)
            await router.run_handlers()
            assert await jobs.result(await jobs.submit(number)) == 2 * number
            for handler in router.handlers.values():
                handler.stop()
                await handler.wait_stopped()
    assert [line for line in logs if line["log_level"] != "info"] == []
