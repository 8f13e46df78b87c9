"""The manual's table of what each backend can do agrees with the backends."""

import re
from pathlib import Path

import pytest

from headrace import ArgumentError, backend
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from tests.support.broker_fixtures import amqp_server, amqp_url, nats_server, nats_url  # noqa: F401

PAGE = (Path(__file__).parents[1] / "docs/choosing.md").read_text()


def column(name):
    """Whether each row says that the backend can do it, with no other backend's help."""
    table = PAGE.partition("## What each can do")[2]
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", table)
    )
    index = [cell.lower() for cell in head].index({"amqp": "rabbitmq"}.get(name, name))
    return {row[0]: not row[index].startswith(("No", "With")) for row in rows}


def keeps_jobs(bus):
    try:
        JobQueue("table", bus)
    except ArgumentError:
        return False
    return True


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["memory", "sqlite", "postgres", "redis", "kafka", "amqp", "nats"])
async def test_each_cell_that_is_an_ability_is_true(name, request, topic):
    url = "memory://" if name == "memory" else request.getfixturevalue(f"{name}_url")
    bus = from_url(url, create_topics=True) if name == "kafka" else from_url(url)
    async with bus, bus.subscribe(topic, group="table", start=None) as member:
        found = {
            "Failing keys wait": isinstance(bus, backend.ListsStuckKeys),
            "Delayed messages": isinstance(bus, backend.DelaysMessages),
            "shared limits": isinstance(bus, backend.Store),
            "atomic=True": isinstance(member, backend.CommitsAtomically),
            "Outbox and inbox": hasattr(bus, "publish_in") and hasattr(bus, "mark_handled"),
            "Job queues": keeps_jobs(bus),
            "max_deliveries": isinstance(member, backend.AttributesCrashes),
            "Backlog": isinstance(bus, backend.ReportsBacklog),
            "History": isinstance(bus, backend.ReadsHistory),
            "Moving a group": isinstance(bus, backend.SeeksGroups),
        }
    said = {part: can for part in found for row, can in column(name).items() if part in row}
    assert said == found
