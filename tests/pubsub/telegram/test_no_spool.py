"""What a bot without a spool does about updates that fail or hang, with the default settings."""

from collections import Counter

import anyio
import httpx
import pytest
from prometheus_client import CollectorRegistry

from headrace import Backoff, Message, Reject, Router
from headrace.plugins import Health, Prometheus
from headrace.pubsub.telegram import TelegramWebhook, _giving_up
from tests.pubsub.telegram.test_spool import push
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

QUICKLY = Backoff(0.002, 0.01)
# With the default back-off, this many take over a minute.
ATTEMPTS = 20


class Database:
    """A handler that fails for the chats for which `is_down` says so."""

    def __init__(self, router, is_down, error=ConnectionError):
        self.is_down, self.error = is_down, error
        self.failures, self.saved = Counter(), []
        router.add_handler("work", self.save, topic="message", concurrency=8, redelivery=QUICKLY)

    async def save(self, message: Message) -> None:
        if self.is_down(chat := int(message.key)):
            self.failures[chat] += 1
            raise self.error
        self.saved.append(chat)


@pytest.mark.parametrize(("before", "during"), [(0, 60), (0, 150), (70, 150)])
async def test_an_outage_of_the_users_database_drops_nothing(before, during, telegram, bot, logs):
    router, chats = bot(), list(range(1, 1 + before + during))
    database = Database(router, lambda chat: chat > before)
    for chat in chats:
        telegram.say(chat, "hello")
    async with router:
        await until(lambda: database.failures[before + 1] >= ATTEMPTS, 60)
        database.is_down = lambda _: False
        await until(lambda: not telegram.unconfirmed)
    assert sorted(database.saved) == chats
    assert not lines(logs, "gave up")


async def test_a_failing_update_is_kept_until_it_holds_up_others_that_succeed(telegram, bot):
    given_up = []
    router = bot(on_give_up=lambda message, error: given_up.append(message.key))
    database = Database(router, lambda chat: chat == 1)
    for chat in range(1, 51):
        telegram.say(chat, "hello")
    async with router:
        await until(lambda: len(database.saved) == 49 and database.failures[1] >= ATTEMPTS)
        assert (given_up, telegram.unconfirmed) == ([], 50)
        for chat in range(51, 151):
            telegram.say(chat, "hello")
        await until(lambda: not telegram.unconfirmed)
    assert (given_up, sorted(database.saved)) == (["1"], list(range(2, 151)))


async def test_a_failing_update_is_not_kept_for_ever(telegram, bot, logs, monkeypatch):
    router = bot()
    database = Database(router, lambda _: True)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: database.failures[1] >= ATTEMPTS)
        assert telegram.unconfirmed == 1
        monkeypatch.setattr(_giving_up, "KEPT_FOR", 0.01)
        await until(lambda: not telegram.unconfirmed)
    assert lines(logs, "gave up")


async def test_a_rejected_update_is_given_up_on_at_once(telegram, bot):
    router = bot()
    database = Database(router, lambda _: True, Reject)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: not telegram.unconfirmed)
    assert database.failures == {1: 1}


async def test_a_webhook_drops_nothing_in_an_outage_and_says_when_to_try_again(logs):
    webhook = TelegramWebhook("secret", timeout=0.05)
    router, chats = Router("bot", webhook), list(range(1, 61))
    database = Database(router, lambda _: True)
    answers = {}

    async def deliver(chat):
        update = {"update_id": chat, "message": {"chat": {"id": chat}}}
        status, headers = await push(webhook, update)
        answers[chat] = status, headers.get(b"retry-after")

    async def all_answer(answer):
        async with anyio.create_task_group() as tasks:
            for chat in chats:
                if answers.get(chat) != answer:
                    tasks.start_soon(deliver, chat)
        return set(answers.values()) == {answer}

    async with router:
        assert await all_answer((503, b"2"))
        await until(lambda: max(database.failures.values(), default=0) >= ATTEMPTS, 60)
        database.is_down = lambda _: False
        await until(lambda: all_answer((200, None)))
    assert sorted(database.saved) == chats
    assert not lines(logs, "gave up")


@pytest.mark.parametrize("chats", [1, 301])
async def test_a_hung_call_that_holds_up_the_bot_shows_in_state_probe_and_gauge(
    chats, telegram, bot
):
    router, release, registry = bot(), anyio.Event(), CollectorRegistry()
    router.add_plugin(health := Health())
    router.add_plugin(Prometheus(registry=registry))
    probe = httpx.AsyncClient(transport=httpx.ASGITransport(health.app), base_url="http://app")

    @router.handler("work", topic="message", concurrency=8)
    async def work(message: Message) -> None:
        if message.key == "1":
            await release.wait()

    async def shows(*signs):
        ready = (await probe.get("/ready")).status_code
        gauge = registry.get_sample_value("headrace_handler_blocked", {"handler_name": "work"})
        return (router.handlers["work"].state, ready, gauge) == signs

    for number in range(301):
        telegram.say(1 + number % chats, "hello")
    async with probe, router:
        await until(lambda: shows("stalled", 503, 1))
        release.set()
        await until(lambda: not telegram.unconfirmed)
        await until(lambda: shows("running", 200, 0))
