"""A handler stops while others go on, and the bot's one offset must move."""

from functools import partial

import anyio
import httpx
import pytest

from headrace import Message, Router
from headrace.pubsub.telegram import TelegramWebhook
from tests.pubsub.telegram.test_polling import collect, offsets
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def vacancy(monkeypatch):
    """Sets how long a stopped handler's place is kept."""
    return partial(monkeypatch.setattr, "headrace.pubsub.telegram._inboxes._VACANCY")


def stopping_after_one(router):
    """Add a handler that stops in its first call, beside one that goes on."""
    collect(router, "callback_query", "other")

    async def old(_: Message) -> None:
        handler.stop()

    return (handler := router.add_handler("old", old, topic="message"))


@pytest.mark.parametrize("topic", ["message", "*"])
async def test_its_updates_pass_to_a_successor(topic, telegram, bot, vacancy):
    vacancy(3600)
    given_up = []
    old = stopping_after_one(router := bot(on_give_up=lambda *args: given_up.append(args)))
    numbers = [telegram.say(1, "hello") for _ in range(3)]
    async with router:
        await old.wait_stopped()
        numbers.append(telegram.say(1, "between the two"))
        telegram.press(1, "still served")
        await until(lambda: router.handlers["other"].stats().acked)
        seen = collect(router, topic, "new")
        await router.run_handlers()
        vacancy(0)
        await until(lambda: not telegram.unconfirmed)
    assert (seen, given_up) == (numbers[1:], [])


async def test_a_successor_may_start_first(telegram, bot, vacancy):
    vacancy(0)
    router = bot()

    @router.handler("old", topic="message")
    async def old(message: Message) -> None:
        message.nack(3600)

    numbers = [telegram.say(1, "hello") for _ in range(3)]
    async with router:
        await until(lambda: router.handlers["old"].stats().nacked)
        seen = collect(router, "message", "new")
        await router.run_handlers()
        router.handlers["old"].stop()
        await until(lambda: not telegram.unconfirmed)
    assert seen == numbers


async def test_with_no_successor_what_it_left_is_given_up_on(telegram, bot, vacancy, logs):
    vacancy(0)
    given_up = []

    async def keep(message, error):
        await anyio.sleep(0.01)
        given_up.append((message.uuid, telegram.unconfirmed > 0))

    stopping_after_one(router := bot(on_give_up=keep))
    for _ in range(3):
        telegram.say(1, "hello")
    async with router:
        await until(lambda: not telegram.unconfirmed)
    assert given_up == [("4242:101", True), ("4242:102", True)]
    assert "stopped" in lines(logs, "gave up")[0]["error"]


async def test_a_bot_that_never_gives_up_keeps_what_it_left(telegram, bot, vacancy, logs):
    vacancy(0)
    stopping_after_one(router := bot(give_up_after=None))
    numbers = [telegram.say(1, "hello") for _ in range(3)]
    async with router:
        await until(lambda: lines(logs, "stopped and was not replaced"))
        seen = collect(router, "message", "new")
        await router.run_handlers()
        await until(lambda: not telegram.unconfirmed)
    assert seen == numbers[1:]


@pytest.mark.parametrize("give_up_after", [5, None])
async def test_what_comes_later_is_ignored(give_up_after, telegram, subscriber, vacancy, logs):
    vacancy(0)
    router = Router("bot", updates := subscriber(give_up_after=give_up_after))
    old = stopping_after_one(router)
    async with router:
        await until(lambda: offsets(telegram))
        old.stop()
        await old.wait_stopped()
        telegram.say(1, "hello")
        await until(lambda: not telegram.unconfirmed)
    assert updates.ignored == {"message": 1}
    assert not lines(logs, "gave up")


async def test_a_webhook_gives_up_before_it_answers_200(vacancy):
    vacancy(0)
    given_up = []
    webhook = TelegramWebhook("secret", on_give_up=lambda message, _: given_up.append(message.uuid))
    router = Router("bot", webhook)
    collect(router, "callback_query")

    @router.handler("old", topic="message")
    async def old(message: Message) -> None:
        message.nack(3600)
        router.handlers["old"].stop()

    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(webhook),
        base_url="http://127.0.0.1",
        headers={"X-Telegram-Bot-Api-Secret-Token": "secret"},
    )
    async with client, router:
        answers = [await client.post("/", json={"update_id": 1, "message": {}}) for _ in range(2)]
    assert ([answer.status_code for answer in answers], given_up) == ([503, 200], ["webhook:1"])
