import pytest

from headrace import Message
from headrace.pubsub import from_url
from tests.cli.topics import take

pytestmark = pytest.mark.anyio


async def test_only_a_stopped_group_is_moved(headrace, url, bus, topic):
    seek = ("seek", url, topic, "--group", topic, "--to")
    await bus.publish(topic, *(Message(str(n), key="k") for n in range(10)))
    async with bus.subscribe(topic, group=topic) as subscription:
        await subscription.commit(await take(subscription, 4))
        assert "1 live member" in await headrace(*seek, "earliest").refused(1)

    dry_run = await headrace(*seek, "latest", "--dry-run").ended()
    assert "would repeat 0 messages and skip 6" in dry_run.out
    [result] = (await headrace(*seek, "1h", "--json").ended()).objects
    assert (result["repeated"], result["skipped"], result["dry_run"]) == (4, 0, False)
    async with bus.subscribe(topic, group=topic) as subscription:
        assert [int(each.payload) for each in await take(subscription, 10)] == list(range(10))


async def test_a_missing_group_is_made_only_on_request(headrace, sqlite_url):
    seek = ("seek", sqlite_url, "orders", "--group", "new", "--to", "latest")
    async with from_url(sqlite_url) as bus, bus.subscribe("orders", group="old"):
        await bus.publish("orders", Message())
        assert "no group 'new': it has 'old'" in await headrace(*seek).refused(1)
        assert await bus.backlog("orders", "new") is None
        assert "skip 1" in (await headrace(*seek, "--create").ended()).out
        assert (await bus.backlog("orders", "new")).waiting == 0


async def test_a_time_in_the_future_is_refused_and_skips_nothing(headrace, sqlite_url):
    async with from_url(sqlite_url) as bus:
        await bus.publish("orders", Message())
        await bus.seek("orders", "g", "earliest")
        seek = headrace("seek", sqlite_url, "orders", "--group", "g", "--to", "2999-01-31T09:00Z")
        assert "is in the future" in await seek.refused(2)
        assert (await bus.backlog("orders", "g")).waiting == 1
