import pytest
import redis.asyncio as redis

from headrace import Router
from headrace.pubsub.redis import RedisPubSub
from tests.support.proxy import Proxy


@pytest.fixture
async def client(redis_url):
    async with redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def bus(redis_url):
    async with RedisPubSub(redis_url) as bus:
        yield bus


@pytest.fixture
def proxy(own_redis):
    with Proxy(own_redis.port) as proxy:
        proxy.url = f"redis://127.0.0.1:{proxy.port}"
        yield proxy


@pytest.fixture
def service(topic):
    """Makes a router whose one handler, `h`, reads `topic` in the group `g`."""

    def make(bus, func, **options):
        router = Router("test", bus, close_pubsubs=False)
        router.add_handler("h", func, topic=topic, group="g", **options)
        return router

    return make
