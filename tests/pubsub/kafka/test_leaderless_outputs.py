import pytest

from headrace import CloseTimeoutError, Message, Router
from headrace.pubsub import from_url
from tests.support import KafkaBroker, or_skip
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_outputs_for_a_healthy_partition_do_not_wait_for_one_with_no_leader(logs):
    with or_skip(), KafkaBroker() as survivor, survivor.companion() as doomed:
        async with OtherClients(survivor.url) as others:
            await others.create("out", partitions=2)
            [described] = await others.admin.describe_topics(["out"])
        [healthy] = [p["partition"] for p in described["partitions"] if p["leader"] == 1]
        inputs, kafka = from_url("memory://"), from_url(survivor.url, timeout=300)
        await kafka.publish("out", Message())
        doomed.kill()
        router = Router("test", inputs, close_timeout=0)

        @router.handler("h", topic="in", publisher=kafka, publish_to="out")
        async def relay(payload: bytes):
            return payload

        messages = [Message(key=f"k{number}") for number in range(200)]
        storable = sum(kafka.partition_of("out", message) == healthy for message in messages)
        assert 50 < storable < 150
        with pytest.raises(CloseTimeoutError, match=f"outputs of {200 - storable} message"):  # noqa: PT012
            async with router:
                await inputs.publish("in", *messages)
                await until(lambda: router.handlers["h"].stats().acked == storable)
