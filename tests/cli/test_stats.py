import signal

import pytest

from headrace import Message, Router
from headrace.pubsub import from_url
from tests.cli.topics import take
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_it_shows_what_a_group_has_left(headrace, url, bus, topic):
    await bus.publish(topic, *(Message(key="k") for _ in range(10)))
    await bus.publish(f"{topic}-unread", Message())
    async with bus.subscribe(topic, group=topic) as subscription:
        await subscription.commit((await take(subscription, 5))[:3])
        command = await headrace("stats", url, topic, f"{topic}-unread", "--json").ended()

    read, unread = command.objects
    assert (read["topic"], read["group"]) == (topic, topic)
    assert (read["waiting"], read["pending"]) == ((7, None) if "kafka" in url else (5, 2))
    assert read["oldest_age"] > 0
    assert read["publish_rate"] == read["ack_rate"] == 0
    assert (unread["topic"], unread["group"], unread["waiting"]) == (f"{topic}-unread", None, None)


async def test_watching_tells_a_group_that_moves_from_one_that_does_not(headrace, url, bus, topic):
    async def ignore(_: Message) -> None: ...

    def rows(name):
        return [row for row in command.objects if row["group"] == f"{topic}.{name}"]

    router = Router(topic, bus, close_pubsubs=False)
    router.add_handler("quick", ignore, topic=topic)
    stuck = router.add_handler("stuck", ignore, topic=topic)
    async with router:
        await bus.publish(topic, Message())
        await until(lambda: stuck.stats().acked)
        stuck.stop()
        await stuck.wait_stopped()
        command = headrace("stats", url, topic, "--watch", "--json")
        await command.said("stuck")
        await bus.publish(topic, *(Message() for _ in range(100)))
        await until(lambda: any(row["ack_rate"] for row in rows("quick")))
        await until(lambda: any(row["publish_rate"] for row in rows("stuck")))
        await until(lambda: rows("stuck")[-1]["waiting"] == 100)
    assert rows("stuck")[-1]["ack_rate"] < max(row["publish_rate"] for row in rows("stuck"))


async def test_the_live_table_follows_the_broker_and_obeys_no_name(
    headrace, redis_url, redis_bus, topic
):
    async with redis_bus.subscribe(topic, group="[red]\x1b[9m"):
        command = headrace("stats", redis_url, topic, "--watch", terminal=True)
        await command.said(r"[red]\x1b[9m")
        await redis_bus.publish(topic, *(Message() for _ in range(1234)))
        await command.said("1,234")
    command.process.send_signal(signal.SIGINT)
    assert "\x1b[9m" not in (await command.ended(130)).out


async def test_a_piped_table_has_every_topic_on_a_line_of_its_own(headrace, own_redis):
    async with from_url(own_redis.url) as bus, bus.subscribe("long" * 50, group="g"):
        await bus.publish("short", Message())
    assert [
        line.split() for line in (await headrace("stats", own_redis.url).ended()).out.splitlines()
    ] == [
        ["Topic", "Group", "Waiting", "Pending", "Oldest", "In/s", "Acked/s"],
        ["long" * 50, "g", "0", "0", "-", "0", "0"],
        ["short", "-", "-", "-", "-", "0", "-"],
    ]


async def test_a_topic_that_does_not_exist_is_an_error(headrace, redis_url, topic):
    assert f"no topic {topic!r}" in await headrace("stats", redis_url, topic).refused(1)
