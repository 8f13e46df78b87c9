import pytest

from headrace.pubsub.conformance import PubSubConformance
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.redis import RedisPubSub
from tests.support.availability import or_skip
from tests.support.redis_cluster import redis_cluster
from tests.support.redis_rewind import rewinding


class TestMemory(PubSubConformance):
    quiet = 0.05

    @pytest.fixture(params=["asyncio", "trio"])
    def anyio_backend(self, request):
        return request.param

    @pytest.fixture
    async def pubsub(self):
        async with MemoryPubSub() as bus:
            yield bus


class TestRedisCluster(PubSubConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls):
        with or_skip(), redis_cluster() as nodes:
            yield nodes

    @pytest.fixture
    async def pubsub(self, nodes):
        async with RedisPubSub(nodes[0].url) as bus:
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

    @pytest.fixture
    def rewind(self, url):
        return lambda topic: rewinding(url, topic)
