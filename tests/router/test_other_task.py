"""Blocks that end in another task than they began in, as pytest-asyncio's fixtures do."""

import asyncio

import pytest

from headrace import Message, Router
from headrace.pubsub import from_url


@pytest.mark.parametrize("backend", ["memory", "redis"])
def test_a_router_can_be_a_fixture(backend, request, topic):
    url = "memory://" if backend == "memory" else request.getfixturevalue("redis_url")
    bus, seen = from_url(url), asyncio.Queue()
    router = Router("test", bus)
    router.add_handler("h", seen.put, topic=topic)

    async def fixture():
        async with router:
            yield

    async def step():
        await anext(steps, None)

    async def test():
        await bus.publish(topic, Message("hello"))
        return await asyncio.wait_for(seen.get(), 20)

    steps = fixture()
    with asyncio.Runner() as runner:
        runner.run(step())
        assert runner.run(test()).payload == b"hello"
        runner.run(step())
        assert router.is_closed
        assert asyncio.all_tasks(runner.get_loop()) == set()
