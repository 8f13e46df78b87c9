"""`CopiesGroups`, on every backend that has it."""

import anyio
import pytest

from headrace import Message, Router
from headrace.pubsub import from_url

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
async def bus(request):
    url = "memory://"
    if request.param != "memory":
        url = request.getfixturevalue(f"{request.param}_url")
    async with from_url(url) as bus:
        yield bus


def named(*uuids):
    return [Message(b"\xff", uuid=uuid, key=uuid[0]) for uuid in uuids]


async def test_a_copied_group_gets_what_its_source_has_not_acked(bus, topic):
    await bus.publish(topic, *named("a1", "b1", "a2", "b2", "c1"))
    async with bus.subscribe(topic, group="old") as old:
        fetched = []
        while len(fetched) < 5:
            fetched += await old.fetch(5)
        await old.commit([m for m in fetched if m.uuid in ("b1", "c1")])
    await bus.publish(topic, *named("a3", "b3"))
    await bus.copy_group(topic, "old", "new")
    await bus.copy_group(topic, "missing", "none")
    assert await bus.groups(topic) == ["new", "old"]

    seen, done, router = [], anyio.Event(), Router("test", bus)

    @router.handler("new", topic=topic, group="new", concurrency=5)
    async def record(message: Message) -> None:
        seen.append((message.uuid, message.deliveries))
        if len(seen) == 5:
            done.set()

    async with router:
        with anyio.fail_after(30):
            await done.wait()
            while (left := await bus.backlog(topic, "new")).pending or left.waiting:
                await anyio.sleep(0.01)
        await bus.copy_group(topic, "old", "new")
        assert await bus.backlog(topic, "new") == left
    in_order = sorted(seen, key=lambda each: each[0][0])
    assert in_order == [(uuid, 1) for uuid in ("a1", "a2", "a3", "b2", "b3")]
