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
async def test_a_bot_answers_and_then_confirms(telegram, bot, publisher, anyio_backend):
    router = bot()

    @router.handler("echo", topic="message", publisher=publisher())
    async def echo(update: dict, message: Message) -> list[Message]:
        return reply(message, update["message"]["text"].upper())

    async with router:
        telegram.say(7, "hello")
        await until(lambda: not telegram.unconfirmed)
        assert telegram.texts(7) == ["HELLO"]


async def test_a_message_is_the_whole_update_keyed_by_its_chat(telegram, subscriber):
    number = telegram.say(-5, "hello", user=7)
    async with subscriber() as updates, consume(updates, "message") as messages:
        message = await anext(messages)
    assert (message.uuid, message.key) == (f"4242:{number}", "-5")
    assert message.json()["message"]["text"] == "hello"
    assert message.published_at == message.json()["message"]["date"]
    assert telegram.unconfirmed == 1


async def test_a_slow_update_holds_the_offset_and_later_ones_run_once(telegram, bot):
    router, release, seen = bot(), anyio.Event(), []

    @router.handler("work", topic="message", concurrency=2)
    async def work(update: dict) -> None:
        seen.append(update["update_id"])
        if update["update_id"] == 100:
            await release.wait()

    telegram.say(1, "slow")
    telegram.say(2, "quick")
    async with router:
        await until(lambda: offsets(telegram).count(100) == 1)
        telegram.say(3, "sent while the offset is held")
        await until(lambda: offsets(telegram).count(100) >= 3)
        assert (seen, max(offsets(telegram))) == ([100, 101, 102], 100)
        release.set()
    assert (seen, telegram.unconfirmed) == ([100, 101, 102], 0)


async def test_a_held_offset_is_not_polled_in_a_loop(telegram, subscriber):
    telegram.say(1, "never acked")
    async with subscriber() as updates, updates.subscribe("message") as subscription:
        await subscription.fetch(1)
        began = anyio.current_time()
        with anyio.move_on_after(1):
            await subscription.fetch(1)
        assert offsets(telegram).count(100) <= 1 + (anyio.current_time() - began) / 0.5


async def test_a_backlog_runs_at_the_limit_with_each_chat_in_order(telegram, bot):
    router, chats, running, peak = bot(), defaultdict(list), set(), 0
    for number in range(10_000):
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
        await until(lambda: not telegram.unconfirmed, timeout=90)
    assert (peak, sum(map(len, chats.values()))) == (8, 10_000)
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


async def test_an_update_is_confirmed_when_every_matching_handler_has_it(telegram, bot):
    router, release = bot(), anyio.Event()
    quick = collect(router, "message")

    @router.handler("audit", topic="*")
    async def audit(_: Message) -> None:
        await release.wait()

    number = telegram.say(1, "hello")
    async with router:
        await until(lambda: quick and number in offsets(telegram))
        assert telegram.unconfirmed == 1
        release.set()
        await until(lambda: not telegram.unconfirmed)
    assert quick == [number]


async def test_kinds_without_a_handler_are_counted_and_confirmed(telegram, subscriber):
    async with subscriber() as updates, consume(updates, "message"):
        telegram.press(1, "a")
        telegram.press(1, "b")
        telegram.push("hologram", {"depth": 3})
        await until(lambda: not telegram.unconfirmed)
    assert updates.ignored == {"callback_query": 2, "hologram": 1}


async def test_an_unknown_kind_reaches_its_handler_and_the_wildcard(telegram, bot, logs):
    router = bot()
    named, everything = collect(router, "hologram"), collect(router, name="all")
    number = telegram.push("hologram", {"chat": {"id": 1}})
    async with router:
        await until(lambda: not telegram.unconfirmed)
    assert named == everything == [number]
    assert lines(logs, "no known kind")[0]["topic"] == "hologram"


@pytest.mark.parametrize("next_id", [5_000_000, 7, 95])
async def test_ids_may_jump_or_begin_again_lower(telegram, bot, next_id):
    router = bot()
    seen = collect(router)
    telegram.say(1, "before the quiet week")
    async with router:
        await until(lambda: offsets(telegram)[-2:] == [101, 0])
        telegram.renumber(next_id)
        telegram.say(1, "after it")
        await until(lambda: not telegram.unconfirmed)
    assert seen == [100, next_id]


async def test_an_update_that_expires_in_mid_call_holds_nothing_up(telegram, bot):
    router, release = bot(), anyio.Event()

    @router.handler("work", topic="*", concurrency=2)
    async def work(update: dict) -> None:
        if "callback_query" in update:
            await release.wait()

    telegram.press(1, "slow")
    async with router:
        await until(lambda: 100 in offsets(telegram))
        telegram.expire()
        telegram.say(2, "later")
        await until(lambda: not telegram.unconfirmed)
        release.set()


async def test_what_is_finished_is_confirmed_while_the_handler_is_busy(telegram, bot):
    router, release = bot(), anyio.Event()

    @router.handler("work", topic="message")
    async def work(message: Message) -> None:
        if message.key == "3":
            await release.wait()

    for chat in range(1, 6):
        telegram.say(chat, "hello")
    async with router:
        await until(lambda: telegram.unconfirmed == 3)
        release.set()


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_the_log_names_the_update_that_holds_up_the_window(concurrency, telegram, bot, logs):
    router, release = bot(), anyio.Event()

    @router.handler("work", topic="message", concurrency=concurrency)
    async def work(message: Message) -> None:
        if message.key == "1":
            await release.wait()

    for chat in range(1, 151):
        telegram.say(chat, "hello")
    async with router:
        [line] = await until(lambda: lines(logs, "holds up"))
        release.set()
        await until(lambda: not telegram.unconfirmed)
    assert (line["update_id"], line["key"]) == (100, "1")


async def test_a_close_confirms_what_finished_and_leaves_the_rest(telegram, bot):
    router = bot()

    @router.handler("work", topic="message")
    async def work(update: dict) -> None:
        if update["update_id"] == 105:
            await router.close()

    for _ in range(200):
        telegram.say(1, "hello")
    await router.run()
    successor = bot()
    seen = collect(successor)
    async with successor:
        await until(lambda: not telegram.unconfirmed)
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
