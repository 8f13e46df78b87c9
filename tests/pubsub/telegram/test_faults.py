import logging
import traceback
from datetime import timedelta

import anyio
import pytest

from headrace import Backoff, BrokerError, HeadraceError, Message, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, TelegramWebhook, reply
from tests.support import Proxy, free_port
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

QUICKLY = Backoff(initial=0.001, maximum=0.005)
RIVAL = "Conflict: terminated by other getUpdates request"


def with_handler(router):
    seen = []

    @router.handler("work", topic="message")
    async def work(update: dict) -> None:
        seen.append(update["message"]["text"])

    return seen


def failing(router, error, **options):
    """Add a handler that fails in chat 1, and list the chat of every call."""
    calls = []

    @router.handler("work", topic="message", redelivery=QUICKLY, **options)
    async def work(message: Message) -> None:
        calls.append(message.key)
        if message.key == "1":
            raise error

    return calls


@pytest.mark.parametrize(
    "trouble",
    [
        lambda telegram: telegram.fail("getUpdates", 502, times=2),
        lambda telegram: telegram.fail("getUpdates", 200),
        lambda telegram: telegram.fail("getUpdates", 404),
        lambda telegram: telegram.fail("getUpdates", 500, "Internal Server Error"),
        lambda telegram: telegram.fail("getUpdates", 409, RIVAL),
        lambda telegram: telegram.hang("getUpdates"),
    ],
    ids=["an HTML 502", "an HTML 200", "an HTML 404", "a 500", "one 409", "a hung connection"],
)
async def test_polling_recovers_from(trouble, telegram, bot, logs):
    router = bot(poll_timeout=1, timeout=0.5)
    seen = with_handler(router)
    trouble(telegram)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: seen and router.handlers["work"].state == "running")
    assert seen == ["hello"]
    assert lines(logs, "polling into the spool failed")


async def test_every_handler_waits_as_long_as_a_429_says(telegram, bot):
    router = bot()
    seen = with_handler(router)
    router.add_handler("other", lambda _: None, topic="callback_query")
    telegram.fail("getUpdates", 429, "Too Many Requests: retry after 1", retry_after=1)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: seen)
        await until(lambda: {h.state for h in router.handlers.values()} == {"running"})
    refused, following, *_ = telegram.calls("getUpdates")
    assert following.at - refused.at >= 1


async def test_a_lost_answer_loses_no_update(telegram, subscriber):
    with Proxy(telegram.port) as proxy:
        router = Router("bot", subscriber(api_url=f"http://127.0.0.1:{proxy.port}"))
        seen = with_handler(router)
        telegram.say(1, "hello")
        dropped = proxy.drop_reply_to(b"getUpdates")
        async with router:
            await until(lambda: seen)
    assert dropped.is_set()
    assert seen == ["hello"]


async def test_a_wrong_token_fails_the_start(telegram, bot):
    router = bot()
    with_handler(router)
    telegram.token = "4242:another"
    with pytest.raises(BrokerError, match=r"401.*@BotFather"):
        await router.run()


async def test_a_token_revoked_later_fails_the_run(telegram, bot):
    router = bot(poll_timeout=1)
    router.add_handler("work", lambda _: setattr(telegram, "token", "4242:new"), topic="*")
    telegram.say(1, "hello")
    with pytest.raises(BrokerError, match=r"401.*@BotFather"):
        await router.run()


async def test_an_unreachable_server_fails_the_start_by_its_address(bot):
    address = f"127.0.0.1:{free_port()}"
    router = bot(api_url=f"http://{address}")
    with_handler(router)
    with pytest.raises(BrokerError, match=address):
        await router.run()


@pytest.mark.parametrize("already", [True, False])
async def test_a_webhook_that_is_set_fails_the_run(already, telegram, bot, publisher):
    async def set_webhook():
        await until(lambda: already or telegram.calls("getUpdates"))
        async with publisher() as api:
            await api.call("setWebhook", url=f"{telegram.url}/hook")

    router = bot()
    with_handler(router)
    async with anyio.create_task_group() as tasks:
        if already:
            await set_webhook()
        else:
            tasks.start_soon(set_webhook)
        with pytest.raises(BrokerError, match=r"has a webhook.*deleteWebhook"):
            await router.run()


async def test_a_rival_that_stays_fails_the_run(bot):
    router, rival = bot(rival_timeout=0.1), bot(rival_timeout=60)
    with_handler(router)
    with_handler(rival)
    async with rival:
        with pytest.raises(BrokerError, match=r"another process is polling.*stop it"):
            await router.run()


@pytest.mark.parametrize(
    "content", [b"17", b"null", b'{"chat":"none"}', b'{"chat":{"id":1},"text":null}']
)
async def test_a_malformed_update_spares_those_around_it(content, telegram, bot):
    router, seen, poison = bot(), [], MemoryPubSub()
    router.add_middleware(PoisonQueue("poison", max_attempts=2, publisher=poison))

    @router.handler("work", topic="message", redelivery=QUICKLY)
    async def work(update: dict) -> None:
        seen.append(update["message"]["text"].upper())

    telegram.say(1, "before")
    number = telegram.push("message", content)
    telegram.say(1, "after")
    async with router:
        await until(lambda: router.handlers["work"].stats().acked == 3)
    assert seen == ["BEFORE", "AFTER"]
    assert [entry.json()["update_id"] for entry in poison.messages("poison")] == [number]


@pytest.mark.parametrize(
    ("broken", "mended"),
    [
        (rb"half \ud83d", "half \ufffd"),
        (rb"\uDE00\ud83d\ude00\ud83d!", "\ufffd\U0001f600\ufffd!"),
        (rb"\\ud83d\udc00", "\\ud83d\ufffd"),
    ],
)
async def test_broken_unicode_spoils_no_batch(broken, mended, telegram, bot):
    router = bot()
    seen = with_handler(router)
    telegram.say(1, "before")
    telegram.push("message", b'{"chat":{"id":1},"text":"%b"}' % broken)
    telegram.say(1, "after")
    async with router:
        await until(lambda: len(seen) == 3)
    assert seen == ["before", mended, "after"]


async def test_a_poison_queue_keeps_an_update_whose_reply_is_refused(telegram, bot, publisher):
    bus, router = MemoryPubSub(), bot()
    router.add_middleware(PoisonQueue("poison", max_attempts=3, publisher=bus))
    router.add_handler("echo", lambda m: reply(m, "hi"), topic="*", publisher=publisher())
    telegram.fail("sendMessage", 400, f"no such path: /bot{telegram.token}/", times=3)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: bus.messages("poison"))
    [kept] = bus.messages("poison")
    assert kept.json()["update_id"] == 100
    assert telegram.token not in kept.metadata["reason_poisoned"]


async def test_a_poison_queue_with_only_telegram_to_publish_to_fails_the_start(bot, publisher):
    router = bot()
    router.add_middleware(PoisonQueue("poison", max_attempts=3))
    failing(router, ValueError(), publisher=publisher())
    with pytest.raises(HeadraceError, match="publisher="), anyio.fail_after(20):
        await router.run()


async def test_the_token_shows_nowhere(telegram, subscriber, publisher, logs, caplog):
    caplog.set_level(logging.DEBUG)
    secret, errors = telegram.token.partition(":")[2], []
    updates, api = subscriber(), publisher()
    router = Router("bot", updates)
    keep = {"publisher": updates.store, "on_poison": lambda _, error: errors.append(error)}
    router.add_middleware(PoisonQueue("poison", max_attempts=2, **keep))
    router.add_handler("echo", lambda m: reply(m, "hi"), topic="*", publisher=api)
    quoting = f"no such path: /bot{telegram.token}/"
    telegram.fail("getUpdates", 502, quoting)
    telegram.fail("sendMessage", 400, quoting.replace(":f", "%3Af"), times=2)
    telegram.say(1, "hello")
    async with router:
        await until(lambda: errors)
    async with publisher(api_url=f"http://127.0.0.1:{free_port()}") as unreachable:
        with pytest.raises(BrokerError) as refused:
            await unreachable.check_connection()
    with pytest.raises(HeadraceError) as malformed:
        TelegramSubscriber(telegram.token + "\n", api_url=telegram.url)
    errors += [refused.value, malformed.value]
    assert len(errors) == 3
    shown = [caplog.text, logs, updates, api, *map(traceback.format_exception, errors)]
    assert "httpcore" in caplog.text
    assert secret not in repr(shown)


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        (TelegramSubscriber, {"token": None}, "token must be a string"),
        (TelegramSubscriber, {"token": "bot4242:abc"}, "@BotFather"),
        (TelegramSubscriber, {"api_url": "localhost:8081"}, "http or https"),
        (TelegramSubscriber, {"api_url": "http://me:pw@127.0.0.1"}, "address alone"),
        (TelegramSubscriber, {"allowed_updates": "message"}, "must be a list"),
        (TelegramSubscriber, {"allowed_updates": ["*"]}, "name each kind"),
        (TelegramSubscriber, {"poll_timeout": 0}, "more than 0"),
        (TelegramSubscriber, {}, 'add spool="sqlite:///bot.db"'),
        (TelegramPublisher, {"chat_limit": 1}, r"\(calls, seconds\)"),
        (TelegramPublisher, {"overall_limit": (0, 1)}, "1 or more"),
        (TelegramPublisher, {"proxy": "http://me:12/34@127.0.0.1"}, "percent-encode"),
        (TelegramPublisher, {"proxy": "127.0.0.1"}, "proxy must be a URL"),
    ],
)
def test_a_wrong_argument_fails_at_once(kind, options, advice, telegram):
    with pytest.raises(HeadraceError, match=advice):
        kind(**{"token": telegram.token, "api_url": telegram.url} | options)


def test_a_topic_outside_allowed_updates_is_refused(subscriber):
    with pytest.raises(ValueError, match="add it to allowed_updates"):
        subscriber(allowed_updates=["message"]).subscribe("callback_query")


async def test_every_duration_takes_a_timedelta(telegram, bot, publisher):
    moment, long = timedelta(milliseconds=1), timedelta(minutes=1)
    router = bot(poll_timeout=timedelta(seconds=1.5), rival_timeout=long, timeout=long)
    api = publisher(timeout=long, publish_timeout=long, chat_limit=(1, moment))
    router.add_handler("echo", lambda m: reply(m, "hi"), topic="*", publisher=api)
    async with router, TelegramWebhook("secret", bot_id=1, spool="memory://", timeout=long):
        telegram.say(1, "hello")
        await telegram.wait_for(1)
    assert telegram.calls("getUpdates")[0].params["timeout"] == 2
