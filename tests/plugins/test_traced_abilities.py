"""A traced publisher can do all that the one inside can."""

import pytest

from headrace import BrokerError, Router
from headrace.backend import ReportsBacklog
from headrace.plugins import OpenTelemetry
from headrace.pubsub import from_url
from tests.support import free_port
from tests.support.messages import numbered
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


async def relay(payload: bytes):
    return payload


async def test_it_merges_reports_and_commits_atomically(redis_url, topic):
    async with OpenTelemetry().traced(from_url(redis_url)) as bus:
        assert bus.merges_publishes
        assert isinstance(bus, ReportsBacklog)
        router = Router("test", bus, close_pubsubs=False)
        router.add_handler("h", relay, topic=topic, publish_to=f"{topic}.out", atomic=True)
        await bus.publish(topic, *numbered(10))
        async with router:
            await drained(bus, topic, "test.h")
        assert await bus.written(f"{topic}.out") == 10


async def test_a_wrong_address_fails_at_start(logs):
    publisher = OpenTelemetry().traced(from_url(f"redis://127.0.0.1:{free_port()}"))
    router = Router("test", from_url("memory://"))
    router.add_handler("h", relay, topic="in", publisher=publisher, publish_to="out")
    with pytest.raises(BrokerError, match="cannot be reached"):
        await router.run()
