from collections import defaultdict
from itertools import pairwise

import anyio
import pytest

from headrace import Message, consume
from headrace.pubsub.telegram import chat_and_user, reply
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


def collect(router, topic="*", name="collect", **options):
    """Add a handler that lists the ids of the updates that it gets."""
    seen = []

    async def note(update: dict) -> None:
        seen.append(update["update_id"])

    router.add_handler(name, note, topic=topic, **options)
    return seen


def offsets(telegram):
    return [call.params["offset"] for call in telegram.calls("getUpdates")]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_bot_answers(telegram, bot, publisher, anyio_backend):
    router = bot()

    @router.handler("echo", topic="message", publisher=publisher())
    async def echo(update: dict, message: Message) -> list[Message]:
        return reply(message, update["message"]["text"].upper())

    async with router:
        telegram.say(7, "hello")
        assert await telegram.wait_for(7) == "HELLO"


async def test_a_message_is_the_whole_update_keyed_by_its_chat(telegram, subscriber):
    number = telegram.say(-5, "hello", user=7)
    async with subscriber() as updates, consume(updates, "message") as messages:
        message = await anext(messages)
    assert (message.uuid, message.key) == (f"4242:{number}", "-5")
    assert message.json()["message"]["text"] == "hello"
    assert message.published_at == message.json()["message"]["date"]


async def test_a_backlog_runs_at_the_limit_with_each_chat_in_order(telegram, bot):
    router, chats, running, peak = bot(), defaultdict(list), set(), 0
    for number in range(2000):
        telegram.say(1 + number % 37, str(number))

    @router.handler("work", topic="message", concurrency=8)
    async def work(update: dict, message: Message) -> None:
        nonlocal peak
        assert message.key not in running
        running.add(message.key)
        peak = max(peak, len(running))
        await anyio.sleep(0.001)
        running.remove(message.key)
        chats[message.key].append(update["update_id"])

    async with router:
        await until(lambda: router.handlers["work"].stats().acked == 2000)
    assert (peak, sum(map(len, chats.values()))) == (8, 2000)
    assert all(a < b for ids in chats.values() for a, b in pairwise(ids))


async def test_chat_and_user_orders_one_user_across_chats(telegram, bot):
    router, release, seen = bot(), anyio.Event(), []

    @router.handler("work", topic="*", concurrency=4, order_by=chat_and_user)
    async def work(update: dict) -> None:
        seen.append(update["update_id"])
        await release.wait()

    first = telegram.say(-1, "in a group", user=7)
    same_user = telegram.press(7, "in private")
    stranger = telegram.say(8, "elsewhere")
    async with router:
        await until(lambda: stranger in seen)
        assert seen == [first, stranger]
        release.set()
        await until(lambda: same_user in seen)


async def test_an_unknown_kind_reaches_its_handler_and_the_wildcard(telegram, bot, logs):
    router = bot()
    named, everything = collect(router, "hologram"), collect(router, name="all")
    number = telegram.push("hologram", {"chat": {"id": 1}})
    async with router:
        await until(lambda: named and everything)
    assert named == everything == [number]
    assert lines(logs, "no known kind")[0]["topic"] == "hologram"


@pytest.mark.parametrize("next_id", [5_000_000, 7, 95])
async def test_ids_may_jump_or_begin_again_lower(telegram, bot, next_id):
    router = bot(poll_timeout=1)
    seen = collect(router)
    telegram.say(1, "before the quiet week")
    async with router:
        await until(lambda: offsets(telegram)[-2:] == [101, 0])
        telegram.renumber(next_id)
        telegram.say(1, "after it")
        await until(lambda: len(seen) == 2)
    assert seen == [100, next_id]


async def test_a_close_repeats_nothing_that_finished_and_leaves_the_rest(telegram, bot, sqlite_url):
    router = bot(spool=sqlite_url)

    @router.handler("work", topic="message")
    async def work(update: dict) -> None:
        if update["update_id"] == 105:
            await router.close()

    for _ in range(200):
        telegram.say(1, "hello")
    await router.run()
    successor = bot(spool=sqlite_url)
    seen = collect(successor, "message", "work")
    async with successor:
        await until(lambda: 299 in seen)
    assert seen == list(range(106, 300))


async def test_a_handler_for_an_opt_in_kind_gets_it_and_the_usual_ones_still_come(telegram, bot):
    router = bot()
    members = collect(router, "chat_member")
    async with router:
        await until(lambda: offsets(telegram))
        number = telegram.push("chat_member", {"chat": {"id": -1}, "from": {"id": 7}})
        await until(lambda: members == [number])
        assert telegram.say(1, "hello") is not None


async def test_allowed_updates_narrows_and_is_not_inherited(telegram, bot):
    for allowed, comes in [(["message"], False), (None, True)]:
        router, polls = bot(allowed_updates=allowed), len(offsets(telegram))
        collect(router)
        async with router:
            await until(lambda polls=polls: len(offsets(telegram)) > polls)
            assert (telegram.press(1, "a") is not None) is comes


async def test_closing_the_subscriber_ends_its_subscriptions(telegram, subscriber):
    updates = subscriber()
    async with consume(updates, "message") as messages:
        await until(lambda: offsets(telegram))
        await updates.aclose()
        await updates.aclose()
        with anyio.fail_after(20):
            assert [message async for message in messages] == []
