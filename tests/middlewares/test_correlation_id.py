import pytest
import structlog

from headrace import Message
from headrace.middlewares import CorrelationId
from tests.support.waiting import lines

pytestmark = pytest.mark.anyio


def chains(service, topic):
    return [message.metadata["correlation_id"] for message in service.bus.messages(topic)]


async def test_the_id_reaches_outputs_and_logs_through_two_handlers(service, logs):
    async def relay(message):
        structlog.get_logger().info("relaying")
        return "next"

    service.router.add_middleware(CorrelationId())
    service.add(relay, publish_to="middle")
    service.add(relay, name="second", topic="middle")
    await service.run(Message(metadata={"correlation_id": "given"}), Message(uuid="first"))
    assert chains(service, "out") == ["given", "first"]
    logged = sorted(line["correlation_id"] for line in lines(logs, "relaying"))
    assert logged == ["first", "first", "given", "given"]


async def test_an_output_keeps_its_own_id_and_a_shared_one_is_not_marked(service):
    shared, own = Message(uuid="shared"), Message(metadata={"correlation_id": "own"})

    async def answer(message):
        return [shared, own]

    service.add(answer, CorrelationId())
    await service.run(Message(uuid="a"), Message(uuid="b"))
    assert chains(service, "out") == ["a", "own", "b", "own"]
