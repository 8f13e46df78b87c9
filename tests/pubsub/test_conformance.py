import pytest

from headrace.pubsub.conformance import PubSubConformance
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.redis import RedisPubSub


class TestMemory(PubSubConformance):
    quiet = 0.05

    @pytest.fixture(params=["asyncio", "trio"])
    def anyio_backend(self, request):
        return request.param

    @pytest.fixture
    async def pubsub(self):
        async with MemoryPubSub() as bus:
            yield bus


class TestRedis(PubSubConformance):
    @pytest.fixture
    def url(self, request):
        if "restart_broker" in request.fixturenames:
            return request.getfixturevalue("own_redis").url
        return request.getfixturevalue("redis_url")

    @pytest.fixture
    async def pubsub(self, url):
        async with RedisPubSub(url) as bus:
            yield bus

    @pytest.fixture
    def restart_broker(self, own_redis):
        return lambda: (own_redis.kill(), own_redis.start())
