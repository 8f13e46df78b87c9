"""What version 1 of the SQL tables stored is migrated at first use, and opens whole."""

from contextlib import closing

import pytest

from headrace import AlreadyHandled, BrokerError, Message, Router, consume
from headrace.pubsub import from_url
from headrace.pubsub._poison import unmarked
from tests.released.scene import ACKED, ORDERS, contents
from tests.released.sql_scene import DUMPS, ODD
from tests.support.databases import connect, stored
from tests.support.messages import numbers
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


def run(url, script):
    prefix = "headrace_" if url.startswith("sqlite") else "headrace."
    with closing(connect(url)) as connection:
        getattr(connection, "executescript", connection.execute)(script.replace("{}", prefix))


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    url = request.getfixturevalue(f"{request.param}_url")
    run(url, DUMPS[request.param].read_text())
    run(url, "UPDATE {}members SET expires = 0")  # whatever this machine's clock says
    return url


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


async def handled(bus, topic, group):
    seen, router = [], Router("shop", bus, close_pubsubs=False)
    router.add_handler("h", lambda message: seen.append(message), topic=topic, group=group)
    async with router:
        await drained(bus, topic, group)
    return seen


async def test_messages_are_whole_and_groups_go_on_where_they_were(bus):
    assert contents(await stored(bus, "orders")) == contents(ORDERS)
    for group, deliveries in (("stopped", 1), ("crashed", 2)):
        seen = await handled(bus, "orders", group)
        assert sorted(m.uuid for m in seen) == [m.uuid for m in ORDERS if m.uuid not in ACKED]
        assert [m.uuid for m in seen if m.key == "b"] == ["1", "5", "7"]
        assert max(message.deliveries for message in seen) == deliveries


async def test_text_that_is_not_utf_8_keeps_its_value_and_its_order(bus):
    await bus.publish(ODD, Message("5", uuid=f"{ODD}5", key=ODD, metadata={ODD: ODD}))
    seen = await handled(bus, ODD, ODD)
    assert contents(seen) == [(f"{ODD}{n}", ODD, b"%d" % n, {ODD: ODD}) for n in (0, 1, 3, 5)]
    assert (seen[0].attempt, str(seen[0].last_error)) == (3, "ValueError: no")
    [half] = await stored(bus, "halves")
    assert (half.key, half.metadata) == ("\ud83d", {"half": "\ud83d"})


async def test_delayed_messages_still_wait_and_can_be_cancelled(bus):
    assert numbers(await bus.list_delayed(ODD)) == [2, 4]
    assert [await bus.cancel_delayed(ODD, f"{ODD}{n}") for n in (2, 4, 4)] == [True, True, False]


async def test_the_inbox_remembers(bus, url):
    async with consume(bus, ODD, group=f"{ODD} inbox") as messages:
        marked = await anext(messages)
        with closing(connect(url)) as connection:
            connection.execute("BEGIN")
            with pytest.raises(AlreadyHandled):
                await bus.mark_handled(connection, marked)


async def test_retention_spares_the_unresolved_poison_entry(bus):
    for topic in ("poison.resolved", "poison"):
        await bus.trim(topic, 0)
    assert [m.uuid async for batch in unmarked(bus, "poison") for m in batch] == ["unresolved"]


@pytest.mark.parametrize("first", ["ROLLBACK", "COMMIT"])
async def test_a_first_publish_in_migrates(bus, url, first):
    with closing(connect(url)) as connection:
        for end in (first, "COMMIT"):
            connection.execute("BEGIN")
            await bus.publish_in(connection, "new", Message("1"))
            connection.execute(end)
    assert await bus.written("new") == 1 + (first == "COMMIT")
    assert len(await stored(bus, ODD)) == 3


async def test_a_tool_that_only_looks_does_not_migrate_under_a_running_service(bus, url):
    await bus.check_storage()
    run(url, "UPDATE {}members SET expires = 4e9")
    with pytest.raises(BrokerError, match="in use by an earlier release"):
        await bus.check_storage()
