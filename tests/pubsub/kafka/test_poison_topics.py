"""Kafka's retention would delete poison entries that nobody has resolved."""

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.support.waiting import until

pytestmark = pytest.mark.anyio

WEEK, COMPRESSED = "604800000", {"compression.type": "gzip"}


@pytest.mark.parametrize(
    ("made_with", "create_topics", "retention"),
    [
        (None, True, "-1"),
        ({}, True, "-1"),  # as by a service that reads the topic, and started first
        (COMPRESSED, True, "-1"),
        ({"retention.ms": "60000"}, True, "60000"),
        ({}, False, WEEK),
    ],
)
async def test_a_poison_topic_is_kept_unless_its_owner_has_decided(
    connect, others, topic, logs, made_with, create_topics, retention
):
    async def has_its_settings():
        wanted = [ConfigResource(ConfigResourceType.TOPIC, topic)]
        [answer] = await others.admin.describe_configs(wanted)
        settings = {name: value for name, value, *_ in answer.resources[0][-1]}
        return settings.items() >= {**(made_with or {}), "retention.ms": retention}.items()

    if made_with is not None:
        await others.create(topic, config=made_with)
    async with connect(create_topics=create_topics) as bus:
        await bus.check_topic(topic)
    await until(has_its_settings)
    warned_of = [line["retention_ms"] for line in logs if "retention_ms" in line]
    assert warned_of == ([] if retention == "-1" else [retention])
