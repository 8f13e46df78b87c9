import pytest

from headrace import Router
from headrace.pubsub import from_url


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
def url(request):
    name = request.param
    return "memory://" if name == "memory" else request.getfixturevalue(f"{name}_url")


@pytest.fixture
async def bus(url, logs):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
async def memory(logs):
    async with from_url("memory://") as bus:
        yield bus


@pytest.fixture
def reader(topic):
    """Makes a router whose `got` lists the messages that it has handled."""

    def make(bus, **options):
        async def note(message):
            router.got.append(message)

        router = Router(topic, bus, close_pubsubs=False)
        router.got = []
        router.add_handler("read", note, **{"topic": topic} | options)
        return router

    return make
