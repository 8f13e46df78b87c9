from contextlib import nullcontext
from functools import partial

import anyio
import pytest

from headrace.pubsub import from_url
from headrace.pubsub.conformance import PubSubConformance


class TestKafka(PubSubConformance):
    @pytest.fixture
    def url(self, request):
        if "restart_broker" in request.fixturenames:
            return request.getfixturevalue("own_kafka").url
        return request.getfixturevalue("kafka_url")

    @pytest.fixture
    async def pubsub(self, url):
        async with from_url(url, create_topics=True, session_timeout=3.0) as bus:
            yield bus

    @pytest.fixture
    def restart_broker(self, own_kafka):
        return lambda: anyio.to_thread.run_sync(lambda: (own_kafka.kill(), own_kafka.start()))

    @pytest.fixture
    def rewind(self, others):
        return lambda topic: nullcontext(partial(others.make_again, topic))
