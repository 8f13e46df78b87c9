import asyncio
from uuid import uuid4

import pytest

from tests.support import KafkaBroker, or_skip

aiokafka = pytest.importorskip("aiokafka")
admin = pytest.importorskip("aiokafka.admin")


@pytest.fixture(scope="module")
def broker():
    with or_skip(), KafkaBroker() as broker:
        yield broker


@pytest.fixture
def topic(broker):
    async def create(name):
        client = admin.AIOKafkaAdminClient(bootstrap_servers=broker.bootstrap)
        await client.start()
        try:
            await client.create_topics([admin.NewTopic(name, 1, 1)])
        finally:
            await client.close()
        return name

    return asyncio.run(create(uuid4().hex))


async def round_trip(topic, value, **login):
    """Publish `value`, then read and commit the first record that the group has yet to see."""
    producer = aiokafka.AIOKafkaProducer(enable_idempotence=True, **login)
    try:
        await producer.start()
        await producer.send_and_wait(topic, value)
    finally:
        await producer.stop()
    async with aiokafka.AIOKafkaConsumer(
        topic, group_id=topic, auto_offset_reset="earliest", enable_auto_commit=False, **login
    ) as consumer:
        record = await consumer.getone()
        await consumer.commit()
        return record.offset, record.value


def sasl(broker, password):
    return {
        "bootstrap_servers": broker.sasl_bootstrap,
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_plain_username": broker.username,
        "sasl_plain_password": password,
    }


def test_sasl_admits_only_the_right_password(broker, topic):
    assert asyncio.run(round_trip(topic, b"a", **sasl(broker, broker.password))) == (0, b"a")
    with pytest.raises(aiokafka.errors.KafkaError):
        asyncio.run(round_trip(topic, b"b", **sasl(broker, "wrong")))


def test_it_serves_tls(broker, topic):
    login = {"security_protocol": "SSL", "ssl_context": broker.ssl_context()}
    trip = round_trip(topic, b"a", bootstrap_servers=broker.ssl_bootstrap, **login)
    assert asyncio.run(trip) == (0, b"a")


@pytest.mark.parametrize("end", [KafkaBroker.stop, KafkaBroker.kill])
def test_records_and_commits_survive_a_restart(broker, topic, end):
    assert asyncio.run(round_trip(topic, b"a", bootstrap_servers=broker.bootstrap)) == (0, b"a")
    end(broker)
    broker.start()
    assert asyncio.run(round_trip(topic, b"b", bootstrap_servers=broker.bootstrap)) == (1, b"b")
