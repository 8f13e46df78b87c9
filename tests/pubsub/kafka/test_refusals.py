"""Batches that the broker refuses with an error that does not say why."""

import pytest
from aiokafka.producer.sender import SendProduceReqHandler
from aiokafka.producer.transaction_manager import TransactionManager

from headrace import Message
from tests.support.kafka_messages import numbered

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("keys", "policy"), [(0, "delete"), (3, "delete"), (3, "compact")])
async def test_a_new_producer_takes_over_when_the_sequence_numbers_run_out(
    bus, others, topic, monkeypatch, keys, policy
):
    def skip_to_the_end(self, partition, _count):
        monkeypatch.undo()
        self.increment_sequence_number(partition, 2**31)

    await others.create(topic, config={"cleanup.policy": policy})
    monkeypatch.setattr(TransactionManager, "increment_sequence_number", skip_to_the_end)
    for start in (0, 5, 10):
        await bus.publish(topic, *numbered(5, start, keys=keys))
    assert [int(record.value) for record in await others.records(topic)] == list(range(15))


@pytest.mark.parametrize("code", [-1, 2, 87])
async def test_a_record_without_a_key_is_sent_again_unless_its_topic_is_compacted(
    bus, others, topic, monkeypatch, code
):
    def refuse(self, response):
        monkeypatch.undo()
        [(_, partitions)] = response.topics
        partitions[0] = (0, code, *partitions[0][2:])
        self.handle_response(response)

    monkeypatch.setattr(SendProduceReqHandler, "handle_response", refuse)
    await bus.publish(topic, Message("no key"))
    assert len(await others.records(topic)) == 2  # This broker did store the first.
