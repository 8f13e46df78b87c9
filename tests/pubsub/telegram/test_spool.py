"""Polling into a spool, with the replicas in one process."""

from collections import defaultdict
from contextlib import AsyncExitStack
from types import SimpleNamespace

import anyio
import pytest

from headrace import Backoff, BrokerError, Message, Reject, RetryLater, Router
from headrace.backend import Change
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramWebhook, _groups, _spool, reply
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

SPOOL = "headrace.telegram.v1:4242"
QUICKLY = Backoff(0.002, 0.01)
POLLS = "this process polls for the bot"


@pytest.fixture
def sqlite(sqlite_url):
    return lambda: from_url(sqlite_url)


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def spool(request, monkeypatch):
    """Makes backends on one store, which no other test has."""
    if request.param == "memory":
        bus = MemoryPubSub()
        monkeypatch.setattr(bus, "aclose", anyio.lowlevel.checkpoint)
        return lambda: bus
    if request.param == "redis":
        url = request.getfixturevalue("own_redis").url
    else:
        url = request.getfixturevalue(f"{request.param}_url")
    return lambda: from_url(url)


def recording(router, seen, name="work", topic="*", **options):
    """Adds a handler that notes each text or button under its chat."""

    async def record(update: dict, message: Message) -> None:
        text = (
            update["message"]["text"] if "message" in update else update["callback_query"]["data"]
        )
        if text == "later" and name == "old":
            raise RetryLater(3600)
        seen[message.key].append(text)

    router.add_handler(name, record, topic=topic, **options)
    return router


async def settled(router, name="work"):
    backlog = await router.handlers[name].backlog()
    return not backlog.waiting and not backlog.pending


async def stored(make, topic=SPOOL):
    async with make() as bus:
        return [message async for batch in bus.history(topic) for message in batch]


async def test_an_update_is_confirmed_once_stored_and_answered_from_the_spool(
    telegram, bot, publisher, spool
):
    router, release = bot(spool=spool()), anyio.Event()

    @router.handler("echo", topic="message", publisher=publisher())
    async def echo(message: Message) -> list[Message]:
        await release.wait()
        return reply(message, f"{message.uuid} {message.key} {message.published_at}")

    number = telegram.push("message", {"chat": {"id": 7}, "date": 1000})
    async with router:
        await until(lambda: not telegram.unconfirmed)
        release.set()
        assert await telegram.wait_for(7) == f"4242:{number} 7 1000"
    async with spool() as bus:
        assert await bus.topics() == {SPOOL: ["message:bot.echo"]}


async def test_a_hung_a_failing_and_a_flooding_chat_hold_up_nobody(telegram, bot, spool):
    router, seen, release = bot(spool=spool()), defaultdict(list), anyio.Event()

    @router.handler("work", topic="message", concurrency=4, prefetch=20, redelivery=QUICKLY)
    async def work(update: dict, message: Message) -> None:
        if message.key == "1":
            await release.wait()
        if message.key == "2" and not release.is_set():
            raise ValueError
        seen[message.key].append(update["message"]["text"])

    texts = list(map(str, range(150)))
    for text in texts:
        telegram.say(1, text)
        telegram.say(2, text)
        telegram.press(1, "a kind with no handler")
    telegram.say(3, "hello")
    async with router:
        await until(lambda: seen["3"] and not telegram.unconfirmed)
        release.set()
        await until(lambda: settled(router))
    assert seen == {"1": texts, "2": texts, "3": ["hello"]}


async def test_150_forwarded_messages_make_nobody_else_wait(telegram, bot, publisher, sqlite):
    router, api = bot(spool=sqlite()), publisher(chat_limit=(1, 1.0))
    router.add_handler("echo", lambda m: reply(m, "seen"), topic="message", publisher=api)
    for _ in range(150):
        telegram.say(1, "forwarded")
    telegram.say(2, "hello")
    async with router:
        await telegram.wait_for(2)
        await until(lambda: not telegram.unconfirmed)
        assert len(telegram.texts(1)) < 50


async def test_a_rejected_update_is_kept(telegram, bot, sqlite):
    router, attempts = bot(spool=sqlite()), []

    @router.handler("work", topic="message", redelivery=QUICKLY)
    async def work(message: Message) -> None:
        attempts.append(message.attempt)
        if message.attempt < 8:
            raise Reject

    telegram.say(1, "hello")
    async with router:
        await until(lambda: 8 in attempts)


async def test_an_update_that_is_sent_again_is_stored_once(telegram, bot, spool):
    seen = defaultdict(list)
    async with recording(bot(spool=spool()), seen):
        number = telegram.say(1, "first")
        await until(lambda: seen["1"] and not telegram.unconfirmed)
    telegram.renumber(number)
    telegram.say(1, "first")
    telegram.say(1, "second")
    async with recording(bot(spool=spool()), seen):
        await until(lambda: "second" in seen["1"])
    assert seen["1"] == ["first", "second"]


async def test_one_replica_polls_and_a_chat_keeps_its_order_across_kinds(
    telegram, bot, spool, logs
):
    seen, texts = defaultdict(list), list(map(str, range(30)))

    def send(some):
        for text in some:
            for chat in range(1, 6):
                (telegram.press if int(text) % 2 else telegram.say)(chat, text)

    first, *others = [recording(bot(spool=spool()), seen, concurrency=3) for _ in range(3)]
    async with AsyncExitStack() as running:
        await running.enter_async_context(first)
        await until(lambda: lines(logs, POLLS))
        for router in others:
            await running.enter_async_context(router)
        send(texts[:15])
        await until(lambda: not telegram.unconfirmed)
        assert len(lines(logs, POLLS)) == 1
        await first.close()
        send(texts[15:])
        await until(lambda: sum(map(len, seen.values())) >= 150)
        assert len(lines(logs, POLLS)) == 2
    assert seen == {str(chat): texts for chat in range(1, 6)}
    assert not lines(logs, "polling into the spool failed")


async def test_polling_goes_on_when_the_handler_that_ran_it_stops(telegram, bot, sqlite):
    seen, router = defaultdict(list), bot(spool=sqlite())
    for name in "abc":
        recording(router, seen, name)
    async with router:
        for name in "ab":
            handler = router.handlers[name]
            handler.stop()
            await handler.wait_stopped()
        telegram.say(1, "hello")
        await until(lambda: seen["1"] == ["hello"])


async def test_handlers_of_two_kinds_may_name_the_same_group(telegram, bot, sqlite):
    seen, router = defaultdict(list), bot(spool=sqlite())
    recording(router, seen, "texts", "message", group="all")
    recording(router, seen, "buttons", "callback_query", group="all")
    for number in range(20):
        telegram.say(1, str(number))
        telegram.press(2, str(number))
    async with router:
        await until(lambda: len(seen["1"]) == len(seen["2"]) == 20)
        await until(lambda: settled(router, "texts"))


async def test_a_renamed_handler_goes_on_where_the_old_one_stopped(telegram, bot, spool):
    seen = defaultdict(list)
    router = recording(bot(spool=spool()), seen, "old", "message")
    recording(router, seen, "buttons", "callback_query")
    for chat, text in [(1, "later"), (2, "done"), (1, "behind")]:
        telegram.say(chat, text)
    async with router:
        await until(lambda: seen["2"])
        await until(lambda: settled(router, "buttons"))
    for name, text in [("new", "third"), ("newer", "fourth")]:
        telegram.say(2, text)
        async with recording(bot(spool=spool()), seen, name, "message") as router:
            await until(lambda text=text: text in seen["2"] and len(seen["1"]) >= 2)
    assert seen == {"1": ["later", "behind"], "2": ["done", "third", "fourth"]}
    async with recording(bot(spool=spool()), again := defaultdict(list), start="earliest"):
        await until(lambda: again == seen)


async def test_a_handler_for_chat_member_gets_its_updates(telegram, bot, sqlite):
    router, seen = recording(bot(spool=sqlite()), {}, topic="message"), []
    router.add_handler("joins", lambda message: seen.append(message.key), topic="chat_member")
    async with router:
        await until(lambda: telegram.calls("getUpdates"))
        telegram.push("chat_member", {"chat": {"id": -5}})
        await until(lambda: seen == ["-5"])


@pytest.mark.parametrize("spool", ["sqlite", "redis", "postgres"], indirect=True)
async def test_what_is_handled_is_trimmed_and_a_forgotten_group_is_named(
    telegram, bot, spool, monkeypatch, logs
):
    for name in ("_KEEP_HANDLED", "_WARNING_INTERVAL", "DAY"):
        monkeypatch.setattr(_spool, name, 0)
    monkeypatch.setattr(_spool, "_TIDY_INTERVAL", 0.02)
    bus, seen = spool(), defaultdict(list)
    async with bus.subscribe(SPOOL, group="*:gone"):
        pass

    def warned():
        return any(line.get("group") == "*:gone" and "trimmed" in line["event"] for line in logs)

    async def is_empty():
        return not await stored(spool)

    telegram.say(1, "hello")
    async with recording(bot(spool=bus), seen):
        await until(lambda: seen["1"] and warned())
        assert not await is_empty()
        await bus.delete_group(SPOOL, "*:gone")
        await until(is_empty)


async def test_an_outage_of_telegram_shows_in_the_state(telegram, bot, sqlite):
    seen = defaultdict(list)
    router = recording(bot(spool=sqlite(), poll_timeout=1), seen)
    async with router:
        token, handler = telegram.token, router.handlers["work"]
        telegram.fail("getUpdates", 502, times=3)
        telegram.say(1, "hello")
        await until(lambda: handler.state == "reconnecting")
        await until(lambda: handler.state == "running" and seen["1"])
    assert token.partition(":")[2] not in repr(await stored(sqlite))


async def test_a_revoked_token_ends_the_run(telegram, bot, sqlite):
    router = recording(bot(spool=sqlite()), {})
    telegram.fail("getUpdates", 401, "Unauthorized")
    with pytest.raises(BrokerError, match="revoked"), anyio.fail_after(20):
        await router.run()


async def test_a_poller_that_shares_no_spool_ends_the_run(telegram, bot, sqlite):
    router = recording(bot(spool=sqlite(), rival_timeout=0.2), {})
    telegram.fail("getUpdates", 409, "Conflict: terminated by other getUpdates request", times=50)
    with pytest.raises(BrokerError, match="the same spool"), anyio.fail_after(20):
        await router.run()


async def test_nothing_is_confirmed_that_the_spool_has_not_taken(telegram, bot, logs):
    router, seen = bot(spool=MemoryPubSub(capacity=150, publish_timeout=0.05)), defaultdict(list)
    texts = list(map(str, range(300)))
    async with recording(router, seen):
        router.handlers["work"].pause()
        for text in texts:
            telegram.say(1, text)
        await until(lambda: lines(logs, "polling into the spool failed"))
        assert telegram.unconfirmed >= 150
        router.handlers["work"].resume()
        await until(lambda: seen["1"] == texts and not telegram.unconfirmed)


@pytest.mark.slow
async def test_it_goes_on_after_redis_has_lost_its_data(telegram, bot, own_redis):
    seen = defaultdict(list)
    buses = [from_url(own_redis.url, lease=1.0) for _ in range(2)]
    first, second = [recording(bot(spool=bus), seen) for bus in buses]
    async with first, second:
        telegram.say(1, "before")
        await until(lambda: seen["1"] and not telegram.unconfirmed)
        await buses[0].run_script("redis.call('FLUSHALL')", ["any"])
        telegram.say(1, "after")
        await until(lambda: "after" in seen["1"])


def test_what_cannot_work_with_a_spool_is_refused(subscriber):
    cannot = SimpleNamespace(subscribe=print, aclose=print)
    with pytest.raises(TypeError, match="use SQLite, Redis or Postgres"):
        subscriber(spool=cannot)
    with pytest.raises(TypeError, match="add spool="):
        TelegramWebhook("secret", bot_id=4242)
    with pytest.raises(TypeError, match="bot_id"):
        TelegramWebhook("secret", spool=MemoryPubSub())


async def push(webhook, update):
    """The status and headers of the answer to a request with this body."""
    sent = []

    async def receive():
        return {"body": update if isinstance(update, bytes) else Message.of(update).payload}

    async def send(event):
        sent.append(event)

    headers = [(b"x-telegram-bot-api-secret-token", b"secret")]
    await webhook({"type": "http", "method": "POST", "headers": headers}, receive, send)
    return sent[0]["status"], dict(sent[0]["headers"])


async def test_webhook_replicas_store_an_update_once_even_before_they_run(spool):
    webhooks = [TelegramWebhook("secret", bot_id=4242, spool=spool()) for _ in range(2)]
    seen, texts = defaultdict(list), list(map(str, range(10)))

    async def deliver(webhook, chat):
        for number, text in enumerate(texts):
            update = {"update_id": 100 * chat + number, "message": {"chat": {"id": chat}}}
            update["message"]["text"] = text
            assert (await push(webhook, update))[0] == 200

    async with anyio.create_task_group() as tasks:
        for webhook in webhooks:
            for chat in (1, 2, 3):
                tasks.start_soon(deliver, webhook, chat)
    first, second = [recording(Router("bot", webhook), seen) for webhook in webhooks]
    async with first, second:
        await until(lambda: settled(first))
    assert seen == dict.fromkeys("123", texts)


async def test_a_webhooks_renamed_handler_repeats_nothing_and_its_spool_is_trimmed(
    sqlite, monkeypatch
):
    seen = defaultdict(list)

    async def is_empty():
        return not await stored(sqlite)

    async def serve(number, name, condition):
        webhook = TelegramWebhook("secret", bot_id=4242, spool=sqlite())
        text = str(number)
        await push(webhook, {"update_id": number, "message": {"chat": {"id": 1}, "text": text}})
        async with recording(Router("bot", webhook), seen, name):
            await until(lambda: text in seen["1"])
            await until(condition)

    await serve(1, "old", lambda: stored(sqlite))
    await serve(2, "new", lambda: stored(sqlite))
    async with sqlite() as bus:
        await bus.delete_group(SPOOL, "*:bot.old")
    monkeypatch.setattr(_spool, "_KEEP_HANDLED", 0)
    monkeypatch.setattr(_spool, "_TIDY_INTERVAL", 0.02)
    await serve(3, "new", is_empty)
    assert seen == {"1": ["1", "2", "3"]}


async def test_a_webhook_whose_spool_fails_asks_telegram_to_try_again():
    async with MemoryPubSub() as bus:
        webhook = TelegramWebhook("secret", bot_id=4242, spool=bus)
    status, headers = await push(webhook, {"update_id": 1, "message": {}})
    assert (status, headers[b"retry-after"]) == (503, b"2")


@pytest.mark.parametrize("depth", [1100, 5000, 50_000])
async def test_a_webhook_refuses_deep_nesting(depth):
    webhook = TelegramWebhook("secret", bot_id=4242, spool="memory://")
    body = b'{"update_id":1,' + b'"message":{' * depth + b"}" * (depth + 1)
    assert (await push(webhook, body))[0] == 400


async def test_a_token_given_as_bot_id_is_not_quoted(telegram):
    with pytest.raises(TypeError, match="bot_id must be a number") as refused:
        TelegramWebhook("secret", bot_id=telegram.token)
    assert telegram.token not in str(refused.value)


async def test_a_kind_is_still_asked_for_after_its_handler_has_stopped(telegram, bot, sqlite):
    seen = defaultdict(list)
    router = recording(bot(spool=sqlite()), seen, topic="message")
    recording(router, seen, "members", "chat_member")
    async with router:
        (members := router.handlers["members"]).stop()
        await until(lambda: members.state == "stopped")
        telegram.say(1, "makes it poll again")
        await until(lambda: seen and not telegram.unconfirmed)
    assert telegram.push("chat_member", {"chat": {"id": -5}}) is not None


async def test_a_poller_that_cannot_reach_telegram_gives_way(telegram, bot, spool, logs):
    seen = defaultdict(list)
    with FakeTelegram() as broken_proxy:
        broken_proxy.fail("getUpdates", 502, times=10_000)
        async with recording(bot(spool=spool(), api_url=broken_proxy.url), seen) as cut_off:
            await until(lambda: lines(logs, POLLS))
            async with recording(bot(spool=spool()), seen):
                telegram.say(1, "hello")
                await until(lambda: seen and cut_off.handlers["work"].state == "running")
    assert seen == {"1": ["hello"]}


async def leave_unfinished(telegram, router, **topics):
    """Run a handler of each name that puts off five updates, until the others have acked them."""

    async def put_off(message: Message) -> None:
        raise RetryLater(0.05)

    others = list(router.handlers.values())
    for name, topic in topics.items():
        router.add_handler(name, put_off, topic=topic)
    async with router:
        for text in "12345":
            telegram.say(1, text)
        await until(lambda: all(other.stats().acked == 5 for other in others))


@pytest.mark.parametrize(
    ("other", "before", "after"),
    [("message",) * 3, ("*", "message", "message"), ("message", "*", "message")],
)
@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("spool", ["memory", "sqlite"], indirect=True)
async def test_a_renamed_handler_gets_its_unfinished_updates_beside_another_of_its_kind(
    other, before, after, comes_first, telegram, bot, spool
):
    audited, seen = defaultdict(list), defaultdict(list)
    router = recording(bot(spool=spool()), audited, "audit", other)
    await leave_unfinished(telegram, router, before=before)
    router, handlers = bot(spool=spool()), [(seen, "after", after), (audited, "audit", other)]
    for each in handlers if comes_first else reversed(handlers):
        recording(router, *each)
    async with router:
        await until(lambda: settled(router, "after"))
    assert seen == audited == {"1": list("12345")}


async def test_a_renamed_handler_repeats_nothing_that_only_another_has_left(telegram, bot, sqlite):
    seen = defaultdict(list)
    await leave_unfinished(telegram, recording(bot(spool=sqlite()), seen, "before"), slow="*")
    router = recording(recording(bot(spool=sqlite()), seen, "after"), defaultdict(list), "slow")
    async with router:
        await until(lambda: settled(router, "after"))
    assert seen == {"1": list("12345")}


async def test_a_start_that_cannot_tell_whose_updates_to_take_is_refused_with_the_cure(
    telegram, bot, sqlite, monkeypatch
):
    monkeypatch.setattr(_groups, "_PATIENCE", 0)
    router, seen = recording(bot(spool=sqlite()), defaultdict(list), "audit"), defaultdict(list)
    await leave_unfinished(telegram, router, before="*")
    with pytest.raises(BrokerError, match=r"'\*:bot.before'.*group="):
        await recording(bot(spool=sqlite()), seen, "after").run()
    async with recording(bot(spool=sqlite()), seen, "after", group="bot.before"):
        await until(lambda: seen["1"] == list("12345"))


async def test_a_new_handler_does_not_replay_what_a_forgotten_group_has_left(
    telegram, bot, sqlite, monkeypatch
):
    monkeypatch.setattr(_groups, "_PATIENCE", 0)
    monkeypatch.setattr(_groups, "DAY", 0)
    async with sqlite() as bus, bus.subscribe(SPOOL, group="*:bot.removed"):
        await bus.publish(SPOOL, Message())
    with pytest.raises(BrokerError, match="delete_group"):
        await recording(bot(spool=sqlite()), {}).run()


@pytest.mark.parametrize("user", ["subscriber", "webhook", "router"])
async def test_a_shared_spool_closes_with_its_last_user(user, telegram, bot, subscriber, sqlite):
    bus, seen, second = sqlite(), defaultdict(list), telegram.add_bot()
    router = recording(bot(spool=bus), seen)
    async with router:
        if user == "router":
            async with recording(Router("other", bus), {}, topic="other"):
                pass
        elif user == "webhook":
            await TelegramWebhook("secret", bot_id=1, spool=bus).aclose()
        else:
            other = subscriber.func(second.token, spool=bus, api_url=second.url)
            recording(router, seen, "other", subscriber=other)
            await router.run_handlers()
            handler = router.handlers["other"]
            await other.aclose()
            await handler.wait_stopped()
        telegram.say(1, "hello")
        await until(lambda: seen["1"])
    with pytest.raises(BrokerError, match="closed"):
        await bus.publish("any", Message())


async def test_of_twenty_bots_one_is_revoked_and_one_removed_and_the_others_go_on(
    telegram, subscriber, publisher, sqlite
):
    bots, bus, failed = [telegram, *(telegram.add_bot() for _ in range(19))], sqlite(), []
    router = Router("bots", bus)
    sources = [subscriber.func(each.token, spool=bus, api_url=each.url) for each in bots]
    for number, (each, source) in enumerate(zip(bots, sources, strict=True)):
        router.add_handler(
            str(number),
            lambda message: reply(message, message.uuid),
            topic="message",
            subscriber=source,
            publisher=publisher.func(each.token, api_url=each.url),
            on_failure=lambda handler, error: failed.append((handler.name, str(error))),
        )
    async with router:
        for each in bots:
            each.say(1, "hello")
            await each.wait_for(1)
        bots[0].token += "-new"
        bots[0].say(1, "ends the poll that is waiting")
        (removed := router.handlers["1"]).stop()
        await removed.wait_stopped()
        await sources[1].aclose()
        await until(lambda: failed)
        for each in bots[1:]:
            each.say(2, "hello")
        answers = [await each.wait_for(2) for each in bots[2:]]
        assert [handler.state for handler in router.handlers.values()] == ["running"] * 18
    assert answers == [f"{bot_id}:101" for bot_id in range(4244, 4262)]
    assert ([name for name, _ in failed], "revoked" in failed[0][1]) == (["0"], True)
    assert (bots[1].texts(2), bots[1].unconfirmed > 0) == ([], True)


async def test_a_poller_that_loses_its_turn_waits_for_it_and_polls_again(
    telegram, bot, sqlite_url, logs
):
    bus, seen = from_url(sqlite_url, lease=0.6), defaultdict(list)
    async with recording(bot(spool=bus), seen):
        await until(lambda: telegram.calls("getUpdates"))
        await bus.write_records(SPOOL, Change(put={"poller": b"another"}, ttl=1))
        await until(lambda: len(lines(logs, POLLS)) > 1)
        telegram.say(1, "hello")
        await until(lambda: seen["1"])
