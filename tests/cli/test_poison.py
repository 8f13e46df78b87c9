from datetime import datetime

import pytest

from headrace import Message, Router
from headrace.middlewares import Deduplicate, PoisonQueue
from headrace.pubsub import from_url
from headrace.pubsub.cron import Cron
from headrace.pubsub.telegram import TelegramSubscriber
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.cli.topics import refuse_writes, stored
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def poison(topic):
    return f"{topic}.poison"


def entry(topic, payload="", *, group="g", uuid=None, **facts) -> Message:
    """As a `PoisonQueue` writes it."""
    facts = {"topic": topic, "group": group, "handler": "h", "reason": "Error"} | facts
    metadata = {f"{name}_poisoned": value for name, value in facts.items() if value}
    return Message(payload, uuid=uuid, key="k", metadata=metadata)


async def join(bus, topic):
    async with bus.subscribe(topic, group="g"):
        pass


async def test_a_requeued_message_reaches_only_the_group_that_failed_it(
    headrace, url, bus, topic, poison
):
    calls = {"mail": [], "bill": [], "audit": []}
    broken = {"mail", "bill"}

    def handler(name):
        async def handle(message: Message) -> None:
            calls[name].append((message.uuid, message.key, message.payload, message.metadata))
            if name in broken:
                raise ValueError(f"{name} is down")

        return handle

    async def settled(entries):
        for name in calls:
            await drained(bus, topic, f"{topic}.{name}")
        assert len(await stored(bus, poison)) == entries

    async def listed():
        return (await headrace("poison", "list", url, poison, "--json").ended()).objects

    router = Router(topic, bus, close_pubsubs=False)
    router.add_middleware(PoisonQueue(poison, max_attempts=1), Deduplicate())
    for name in calls:
        router.add_handler(name, handler(name), topic=topic)
    async with router:
        await bus.publish(topic, Message(b"\xff", uuid="u", key="k", metadata={"a": "b"}))
        await until(lambda: all(calls.values()))
        await settled(entries=2)
        [first] = [row for row in await listed() if row["handler"] == "mail"]
        assert (first["reason"], first["attempts"]) == ("ValueError: mail is down", 1)
        assert (first["topic"], first["group"]) == (topic, f"{topic}.mail")

        await headrace("poison", "requeue", url, poison, first["id"]).ended()
        await settled(entries=3)
        bill, mail = sorted(await listed(), key=lambda row: row["handler"])
        assert bill["uuid"] == mail["uuid"] == "u"
        assert mail["id"] != first["id"]

        broken.clear()
        command = await headrace("poison", "requeue", url, poison, "u", "--json").ended()
        await settled(entries=3)

    assert command.objects == [{"requeued": 2}]
    assert await listed() == []
    original = ("u", "k", b"\xff", {"a": "b"})
    assert calls == {"mail": [original] * 3, "bill": [original] * 2, "audit": [original]}


async def test_dropped_entries_are_listed_no_more(headrace, url, bus, topic, poison):
    entries = [entry(topic, handler="even" if n % 2 == 0 else "odd") for n in range(700)]
    for number, message in enumerate(entries):
        message.key = str(number)
    await bus.publish(poison, *entries)

    command = await headrace("poison", "drop", url, poison, "--all", "--handler", "odd").ended()
    assert command.out == "Dropped 350 entries.\n"
    _, *rows, summary = (await headrace("poison", "list", url, poison).ended()).out.splitlines()
    assert [row.split()[-2] for row in rows] == ["even"] * 100
    assert summary.startswith("350 entries unresolved; these are the first 100")
    assert await stored(bus, topic) == []


async def test_the_stored_marks_keep_their_format(headrace, url, bus, topic, poison):
    await bus.publish(poison, entry(topic), entry(topic), entry(topic))
    old, new, other = (await headrace("poison", "list", url, poison, "--json").ended()).objects

    def mark(row, action, **more):
        at = round(row["published_at"] * 1000)
        return {"id": row["id"], "poisoned_at_ms": at, "action": action} | more

    from_a_later_release = mark(old, "archived", by="ada")
    from_a_deleted_topic = mark(other, "dropped", poisoned_at_ms=1)
    earlier = [from_a_later_release, from_a_deleted_topic, "not a mark"]
    await bus.publish(f"{poison}.resolved", *map(Message.of, earlier))
    await headrace("poison", "drop", url, poison, "--all").ended()

    marks = [message.json() for message in await stored(bus, f"{poison}.resolved")]
    written = sorted((m for m in marks if m not in earlier), key=lambda m: m["id"])
    assert written == [mark(new, "dropped"), mark(other, "dropped")]


async def test_a_killed_requeue_loses_nothing(headrace, redis_url, redis_bus, topic, poison):
    entries = [entry(topic) for _ in range(10_000)]
    await join(redis_bus, topic)
    await redis_bus.publish(poison, *entries)

    command = headrace("poison", "requeue", redis_url, poison, "--all")
    await until(lambda: redis_bus.written(topic))
    command.process.kill()
    await headrace("poison", "requeue", redis_url, poison, "--all").ended()

    uuids = [message.uuid for message in await stored(redis_bus, topic)]
    assert list(dict.fromkeys(uuids)) == [message.uuid for message in entries]
    assert len(uuids) <= len(entries) + 200


async def test_an_entry_stays_until_its_own_broker_has_taken_it(
    headrace, redis_url, redis_bus, own_redis, topic, poison
):
    await redis_bus.publish(poison, entry(topic, "hello"))
    requeue = ("poison", "requeue", redis_url, poison, "--all")
    assert "--to" in await headrace(*requeue).refused(1)

    async with from_url(own_redis.url) as source:
        await join(source, topic)
        refuse_writes(own_redis)
        await headrace(*requeue, "--to", own_redis.url).refused(3)
        refuse_writes(own_redis, False)
        await headrace(*requeue, "--to", own_redis.url).ended()
        assert [message.payload for message in await stored(source, topic)] == [b"hello"]
    assert await stored(redis_bus, topic) == []


async def test_an_entry_with_no_group_needs_broadcast(
    headrace, redis_url, redis_bus, topic, poison
):
    await join(redis_bus, topic)
    await redis_bus.publish(poison, entry(topic, "private", group=None), entry(topic, "grouped"))
    command = headrace("poison", "requeue", redis_url, poison, "--all")
    assert "--broadcast" in await command.refused(1)
    assert command.out == "Requeued 1 entry.\n"

    await headrace("poison", "requeue", redis_url, poison, "--all", "--broadcast").ended()
    _, private = await stored(redis_bus, topic)
    assert (private.payload, private.metadata) == (b"private", {})


async def test_on_kafka_nothing_is_sent_until_marks_can_be_stored(
    headrace, kafka_url, topic, poison
):
    url = kafka_url.partition("?")[0]
    async with from_url(url, create_topics=True) as bus:
        await bus.publish(topic, Message())
        await bus.publish(poison, entry(topic, group=None))
        command = headrace("poison", "requeue", url, poison, "--all", "--broadcast")
        assert f"no topic '{poison}.resolved'" in await command.refused(3)
        assert len(await stored(bus, topic)) == 1


async def test_one_unknown_id_changes_nothing(headrace, redis_url, redis_bus, topic, poison):
    await redis_bus.publish(poison, entry(topic, uuid="u"))
    assert "'typo'" in await headrace("poison", "drop", redis_url, poison, "u", "typo").refused(1)
    assert await stored(redis_bus, f"{poison}.resolved") == []


async def test_an_entry_is_shown_whole_and_harmless(headrace, url, bus, topic, poison):
    await bus.publish(poison, entry(topic, "\x1b[2J" + "x" * 500, uuid="u", reason="[/]\x1b[9m"))
    shown = await headrace("poison", "show", url, poison, "u", terminal=True).ended()
    listed = await headrace("poison", "list", url, poison, terminal=True).ended()

    assert r"payload   \x1b[2J" + "x" * 500 in shown.out
    for out in (shown.out, listed.out):
        assert r"[/]\x1b[9m" in out
        assert "\x1b[9m" not in out


@pytest.mark.parametrize("words", ["list", "requeue --all", "drop --all"])
async def test_a_topic_that_does_not_exist_is_pointed_out(headrace, url, bus, poison, words):
    await bus.check_connection()  # On SQL, this makes the tables.
    command = await headrace("poison", *words.split(), url, poison).ended()
    assert f"no topic {poison}" in command.err


@pytest.mark.parametrize("url", ["redis", "sqlite", "postgres"], indirect=True)
async def test_a_requeued_tick_runs_once_with_its_own_time(headrace, url, bus, topic, poison):
    ticks = []

    async def report(tick: datetime) -> None:
        ticks.append(tick)
        if len(ticks) == 1:
            raise ValueError("no")

    router = Router(topic, bus, close_pubsubs=False)
    router.add_middleware(PoisonQueue(poison, max_attempts=1))
    router.add_handler("h", report, topic="* * * * * *", subscriber=Cron(bus, tz="Asia/Tokyo"))
    async with router:
        await until(lambda: len(ticks) >= 2)
        await headrace("poison", "requeue", url, poison, "--all").ended()
        await until(lambda: ticks[0] in ticks[1:-2])
    regular = [tick for tick in ticks if tick != ticks[0]]
    assert len(ticks) - len(regular) == 2
    assert regular == sorted(set(regular))


@pytest.mark.parametrize("has_spool", [True, False])
async def test_an_update_goes_back_only_to_a_spool(headrace, sqlite_url, poison, has_spool):
    calls = []

    async def answer(message: Message) -> None:
        calls.append(message.uuid)
        if len(calls) == 1:
            raise ValueError("no")

    with FakeTelegram() as telegram:
        bus = from_url(sqlite_url)
        spool = bus if has_spool else "memory://"
        updates = TelegramSubscriber(telegram.token, api_url=telegram.url, spool=spool)
        router = Router("bot", bus)
        router.add_middleware(PoisonQueue(poison, max_attempts=1))
        router.add_handler("h", answer, topic="message", subscriber=updates)
        async with router:
            telegram.say(7, "hello")
            await until(lambda: stored(bus, poison))
            command = headrace("poison", "requeue", sqlite_url, poison, "--all")
            if has_spool:
                await command.ended()
                await until(lambda: calls == calls[:1] * 2)
            else:
                assert "has no spool here" in await command.refused(1)
