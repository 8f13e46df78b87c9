import pytest

from headrace import Router
from headrace.jobs import JobQueue
from headrace.pubsub import from_url


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
async def bus(request):
    name = request.param
    url = "memory://" if name == "memory" else request.getfixturevalue(f"{name}_url")
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
async def jobs(bus, topic):
    async with JobQueue(topic, bus) as jobs:
        yield jobs


@pytest.fixture
def router(bus):
    return Router("test", bus, close_pubsubs=False)
