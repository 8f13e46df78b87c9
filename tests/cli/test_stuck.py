import pytest

from headrace import Backoff, Message, Router
from headrace.pubsub import from_url
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


def service(bus, topic, broken, handled) -> Router:
    async def handle(message: Message) -> None:
        if message.key in broken:
            raise ValueError("[red]\x1b[2Jno")
        handled.append(message.payload)

    router = Router(topic, bus, close_pubsubs=False)
    router.add_handler("h", handle, topic=topic, redelivery=Backoff(3600, 3600))
    return router


async def test_a_key_is_shown_and_retried_while_its_service_runs(headrace, url, bus, topic):
    async def is_stuck():
        return [each.behind for each in await bus.stuck(topic, f"{topic}.h")] == [2]

    broken, handled = {"ada"}, []
    await bus.publish(topic, *(Message(n, key="ada") for n in "123"), Message("0", key="bob"))
    async with service(bus, topic, broken, handled):
        await until(is_stuck)
        [row] = (await headrace("stuck", url, topic, "--json").ended()).objects
        assert (row["group"], row["key"]) == (f"{topic}.h", "ada")
        assert (row["attempts"], row["behind"]) == (1, 2)
        assert row["error"] == r"ValueError: [red]\x1b[2Jno"
        assert row["due_in"] > 600 > row["age"] > 0

        broken.clear()
        await headrace("stuck", url, topic, "--retry", "ada").ended()
        await until(lambda: len(handled) == 4)
    assert handled == [b"0", b"1", b"2", b"3"]
    assert (await bus.topics())[topic] == [f"{topic}.h"]


async def test_a_message_without_a_key_goes_by_its_position(headrace, sqlite_url):
    async def both_are_stuck():
        return len(await bus.stuck("t", "t.h")) == 2

    broken, handled = {None}, []
    async with from_url(sqlite_url) as bus, service(bus, "t", broken, handled):
        await bus.publish("t", Message("first"), Message("second"))
        await until(both_are_stuck)
        listing = await headrace("stuck", sqlite_url, "t", "--limit", 1).ended()
        _, row = listing.out.splitlines()
        assert row.split()[:3] == ["t.h", "-", "1"]
        assert row.rstrip().endswith(r"ValueError: [red]\x1b[2Jno")
        assert "raise --limit" in listing.err

        titles, row = (await headrace("stats", sqlite_url).ended()).out.splitlines()
        assert (titles.split()[-2:], row.split()[-1]) == (["Set", "aside"], "2")

        broken.clear()
        assert "no stuck key" in await headrace("stuck", sqlite_url, "t", "--retry", 3).refused(1)
        await headrace("stuck", sqlite_url, "t", "--retry", 2).ended()
        await until(lambda: handled == [b"second"])
