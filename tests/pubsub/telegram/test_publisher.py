import logging
from itertools import pairwise

import anyio
import pytest

from headrace import BrokerError, Message, PublishError
from headrace.pubsub.telegram import TelegramPublisher, reply
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support import free_port
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

TOO_MANY = "Too Many Requests"


def text(chat, words="hello", **params):
    return Message.of({"chat_id": chat, "text": words, **params})


def times(telegram):
    return [call.at for call in telegram.calls("sendMessage")]


async def test_text_stays_text(telegram, publisher):
    async with publisher() as api:
        await api.publish("sendMessage", text(1, "my_file*.txt <3"))
    assert telegram.texts(1) == ["my_file*.txt <3"]


async def test_a_long_text_is_split(telegram, publisher):
    words = "word " * 2000
    async with publisher() as api:
        await api.publish("sendMessage", text(1, words))
    assert (len(telegram.texts(1)), "".join(telegram.texts(1))) == (3, words)


async def test_call_returns_the_result_and_a_repeated_edit_is_harmless(telegram, publisher):
    async with publisher() as api:
        sent = await api.call("sendMessage", chat_id=1, text="working")
        edit = text(1, "done", message_id=sent["message_id"])
        await api.publish("editMessageText", edit, edit.copy())
    assert telegram.texts(1) == ["done"]


async def test_by_default_it_never_earns_a_429():
    with FakeTelegram(flood_control=True) as telegram:
        async with TelegramPublisher(telegram.token, api_url=telegram.url) as api:
            await api.publish("sendMessage", *map(text, [1, 1, -1, -1, *range(2, 42)]))
        assert [call.status for call in telegram.calls("sendMessage")] == [200] * 44


@pytest.mark.parametrize(
    ("limit", "chats"),
    [("chat_limit", [1] * 6), ("group_limit", [-1] * 6), ("overall_limit", range(1, 7))],
)
async def test_concurrent_calls_share_a_limit(limit, chats, telegram, publisher):
    async with publisher(**{limit: (2, 0.1)}) as api, anyio.create_task_group() as tasks:
        for chat in chats:
            tasks.start_soon(api.publish, "sendMessage", text(chat))
    sent = times(telegram)
    assert len(sent) == 6
    assert all(later - earlier >= 0.1 for earlier, later in zip(sent, sent[2:], strict=False))


async def test_it_waits_as_told_and_keeps_the_chats_order(telegram, publisher):
    telegram.fail("sendMessage", 429, TOO_MANY, retry_after=1)
    async with publisher() as api, anyio.create_task_group() as tasks:
        tasks.start_soon(api.publish, "sendMessage", text(1, "first"))
        await until(lambda: times(telegram))
        await api.publish("sendMessage", text(1, "second"))
    assert telegram.texts(1) == ["first", "second"]
    assert next(b - a for a, b in pairwise(times(telegram))) >= 1


async def test_a_limited_chat_delays_no_other(telegram, publisher):
    telegram.fail("sendMessage", 429, TOO_MANY, retry_after=3600)
    api = publisher(chat_limit=(1, 3600), overall_limit=(1, 0.001))
    async with api, anyio.create_task_group() as tasks:
        tasks.start_soon(api.publish, "sendMessage", text(1, "told to wait"))
        await until(lambda: times(telegram))
        tasks.start_soon(api.publish, "sendMessage", text(2), text(2, "over its limit"), text(3))
        await telegram.wait_for(3)
        await api.publish("sendMessage", text(4))
        await api.publish("sendChatAction", Message.of({"chat_id": 2, "action": "typing"}))
        await telegram.wait_for(2)
        tasks.cancel_scope.cancel()
    assert [len(telegram.texts(chat)) for chat in (1, 2, 3, 4)] == [0, 1, 1, 1]


async def test_a_publish_ends_by_its_deadline_and_says_what_is_unsent(telegram, publisher):
    messages = [text(1), text(1, "over the limit"), text(2)]
    async with publisher(chat_limit=(1, 3600), publish_timeout=1) as api:
        with pytest.raises(PublishError, match="chat 1 is at its limit") as raised:
            await api.publish("sendMessage", *messages)
    assert (raised.value.unsent, raised.value.permanent) == (messages[1:2], False)


async def test_a_refused_message_stops_its_own_chat_alone(telegram, publisher):
    messages = [text(1), text(1, "a_b", parse_mode="Markdown"), text(1), text(2)]
    async with publisher() as api:
        with pytest.raises(PublishError, match="can't parse entities") as raised:
            await api.publish("sendMessage", *messages)
    assert (raised.value.unsent, raised.value.permanent) == (messages[1:3], True)


async def test_a_brief_outage_is_ridden_out_and_a_long_one_reported(telegram, publisher):
    async with publisher(timeout=1) as api:
        telegram.fail("sendMessage", 502)
        telegram.hang("sendMessage")
        await api.publish("sendMessage", text(1))
        telegram.fail("sendMessage", 502, times=3)
        with pytest.raises(PublishError, match="502") as raised:
            await api.publish("sendMessage", text(1))
    assert (telegram.texts(1), raised.value.permanent) == (["hello"], False)


async def test_a_user_who_blocked_the_bot_does_not_repeat_the_handler(
    telegram, bot, publisher, logs
):
    router = bot()
    handler = router.add_handler("hi", lambda m: reply(m, "hi"), topic="*", publisher=publisher())
    telegram.block(1)
    telegram.say(1, "goodbye")
    async with router:
        await until(lambda: handler.stats().acked)
    assert (handler.stats().acked, handler.stats().nacked) == (1, 0)
    assert "blocked" in lines(logs, "dropped")[0]["reason"]


async def test_a_message_follows_its_group_to_the_supergroup(telegram, publisher):
    telegram.migrate(-1, -1001234567890)
    async with publisher() as api:
        await api.publish("sendMessage", text(-1, "one"), text(-1, "two"))
    assert telegram.texts(-1001234567890) == ["one", "two"]


async def test_a_wrong_token_fails_the_start_and_condemns_no_message(telegram, publisher):
    async with publisher() as api:
        telegram.token = "4242:another"
        with pytest.raises(BrokerError, match="@BotFather"):
            await api.check_connection()
        with pytest.raises(PublishError, match="@BotFather") as raised:
            await api.publish("sendMessage", text(1))
    assert not raised.value.permanent


@pytest.mark.parametrize(
    ("method", "payload", "advice"),
    [
        ("bot.poison", "{}", "not the name of a Bot API method"),
        ("sendMesage", "{}", "Check the method's name"),
        ("sendMessage", "hello", "use reply"),
        ("sendMessage", "[]", "JSON object"),
    ],
)
async def test_what_is_no_call_fails_for_good(method, payload, advice, publisher):
    async with publisher() as api:
        with pytest.raises(PublishError, match=advice) as raised:
            await api.publish(method, Message(payload))
    assert raised.value.permanent


async def test_a_closed_publisher_refuses(publisher):
    api = publisher()
    await api.aclose()
    await api.aclose()
    with pytest.raises(PublishError, match="closed"):
        await api.publish("sendMessage", text(1))


async def test_idle_chats_are_forgotten(publisher):
    async with publisher(chat_limit=(1, 1e-6)) as api:
        for chat in range(1, 100):
            await api.publish("sendMessage", text(chat))
        assert len(next(iter(api._senders._clients.values()))[0]._pacer._lanes) <= 2


async def test_a_redirect_that_quotes_the_url_puts_the_token_in_no_log(telegram, publisher, caplog):
    async def redirect(client):
        async with client:
            path = (await client.receive()).split()[1]
            await client.send(
                b"HTTP/1.1 301 Moved\r\nLocation: %b\r\nContent-Length: 0\r\n\r\n" % path
            )
            async for _ in client:
                pass

    caplog.set_level(logging.DEBUG)
    server = await anyio.create_tcp_listener(
        local_host="127.0.0.1", local_port=(port := free_port())
    )
    async with server, anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, redirect)
        async with publisher(api_url=f"http://127.0.0.1:{port}") as api:
            with pytest.raises(BrokerError, match="HTTP 301"):
                await api.check_connection()
        tasks.cancel_scope.cancel()
    assert "receive_response_headers" in caplog.text
    assert telegram.token.partition(":")[2] not in caplog.text
