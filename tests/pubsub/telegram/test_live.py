"""Answers that are shown while they are written, and stopping them."""

import asyncio

import anyio
import pytest

from headrace import Message, PublishError
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramPublisher
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def api(publisher):
    async with publisher() as made:
        yield made


async def test_it_shows_typing_and_then_one_message_that_grows(telegram, api):
    async with api.live(1, message_thread_id=3) as answer:
        [typing] = await until(lambda: telegram.calls("sendChatAction"))
        answer.write("my_")
        assert await telegram.wait_for(1) == "my_"
        answer.write("file")
        await telegram.wait_for(1, "my_file")
        answer.write("*.txt")
    assert telegram.texts(1) == [answer.text] == ["my_file*.txt"]
    assert typing.params == {"chat_id": 1, "message_thread_id": 3, "action": "typing"}


async def test_fast_writers_earn_no_429_under_the_default_limits():
    async def stream(chat):
        async with api.live(chat) as answer:
            for _ in range(300):
                answer.write("word ")
                await anyio.sleep(0.005)

    chats = [-1, *range(1, 36)]
    with FakeTelegram(flood_control=True) as telegram:
        api = TelegramPublisher(telegram.token, api_url=telegram.url)
        async with api, anyio.create_task_group() as tasks:
            for chat in chats:
                tasks.start_soon(stream, chat)
    calls = telegram.calls("sendMessage") + telegram.calls("editMessageText")
    assert {call.status for call in calls} == {200}
    assert [telegram.texts(chat) for chat in chats] == [["word " * 300]] * len(chats)


@pytest.mark.parametrize("unit", ["word ", "😀", "x"])
async def test_a_long_answer_goes_on_in_new_messages(unit, telegram, api):
    async with api.live(1) as answer:
        for _ in range(3):
            answer.write(unit * (3000 // len(unit)))
            await until(lambda: "".join(telegram.texts(1)) == answer.text)
    assert len(telegram.texts(1)) >= 3


async def test_markup_is_plain_while_it_is_open_and_formatted_once_it_closes(telegram, api):
    async with api.live(1, "HTML") as answer:
        answer.write("<b>" + "<i>a</i>" * 1000)
        await until(lambda: len(telegram.texts(1)) == 2)
        answer.write("</b>")
    assert telegram.texts(1) == [answer.text]
    assert telegram.calls("editMessageText")[-1].params["parse_mode"] == "HTML"


@pytest.mark.parametrize(
    ("mode", "text"), [("MarkdownV2", "1.5"), ("HTML", "1 < 2"), ("Markdown", "_" + "a" * 5000)]
)
async def test_refused_markup_arrives_as_plain_text(mode, text, telegram, api):
    async with api.live(1, mode) as answer:
        answer.write(text)
    assert "".join(telegram.texts(1)) == text


@pytest.mark.parametrize("ending", ["error", "scope", "task"])
async def test_the_last_text_arrives_however_the_block_ends(ending, telegram, api):
    async def stream():
        with anyio.CancelScope() as scope:
            async with api.live(1) as answer:
                answer.write("first")
                await telegram.wait_for(1)
                answer.write(" last")
                if ending == "error":
                    raise LookupError
                (scope if ending == "scope" else asyncio.current_task()).cancel()
                await anyio.sleep_forever()

    [outcome] = await asyncio.gather(stream(), return_exceptions=True)
    expected = {"error": LookupError, "scope": type(None), "task": asyncio.CancelledError}
    assert (telegram.texts(1), type(outcome)) == (["first last"], expected[ending])


async def test_a_failed_edit_and_a_deleted_message_lose_no_text(telegram, api):
    async with api.live(1) as answer:
        answer.write("one")
        await telegram.wait_for(1)
        telegram.fail("editMessageText", 400, "Logged out")
        answer.write(" two")
        await until(lambda: telegram.calls("editMessageText"))
        await api.call("deleteMessage", chat_id=1, message_id=1)
    assert telegram.texts(1) == ["one two"]


async def test_a_last_text_that_is_not_sent_raises_unless_the_user_has_gone(telegram, api):
    telegram.block(1)
    async with api.live(1) as answer:
        answer.write("hello")
    telegram.fail("sendMessage", 400, "Logged out", times=9)
    with pytest.raises(PublishError, match="Logged out"):
        async with api.live(2) as answer:
            answer.write("hello")


async def test_a_blank_answer_sends_no_message(telegram, api):
    async with api.live(1) as answer:
        answer.write(" \n")
    assert not telegram.calls("sendMessage")


def generating(router, api, seen):
    """One handler for everything, which answers "go" until it is stopped."""

    @router.handler("all", topic="*", publisher=api, concurrency=4)
    async def handle(update: dict, message: Message) -> None:
        if (text := update.get("message", {}).get("text", "the button")) == "go":
            async with api.live(int(message.key), can_stop=True) as answer:
                answer.write("so far")
                await anyio.sleep_forever()
            text = f"stopped: {answer.stopped}"
        seen.append(text)

    return router


async def test_a_stop_ends_the_generation_on_any_replica_and_keeps_its_place_in_the_chat(
    telegram, bot, publisher, spool_url
):
    seen, memory = [], spool_url == "memory://" and from_url(spool_url)
    one, other = (generating(bot(spool=memory or spool_url), publisher(), seen) for _ in range(2))
    async with one, other:
        telegram.say(1, "go")
        await until(lambda: telegram.draft(1) == "so far")
        telegram.say(1, "between")
        telegram.say(1, "/stop")
        await until(lambda: len(seen) == 3)
    assert (seen, telegram.texts(1)) == (["stopped: True", "between", "/stop"], ["so far"])


async def test_the_stop_button_ends_the_generation(telegram, bot, api):
    async with generating(bot(), api, seen := []):
        telegram.say(1, "go")
        await until(lambda: telegram.draft(1))
        telegram.press_stop(1)
        await until(lambda: len(seen) == 2)
    assert (sorted(seen), telegram.texts(1)) == (["stopped: True", "the button"], ["so far"])


async def test_the_stop_button_does_not_wait_for_its_chats_running_call(telegram, bot):
    router, pressed = bot(), anyio.Event()

    @router.handler("all", topic="*", concurrency=2)
    async def handle(update: dict) -> None:
        await pressed.wait() if "message" in update else pressed.set()

    telegram.say(1, "go")
    telegram.push("stopped_message_generation", {"chat": {"id": 1}, "draft_id": 1})
    async with router:
        await until(lambda: router.handlers["all"].stats().acked == 2)


async def test_a_stop_that_came_before_the_generation_began_ends_it(telegram, bot, api):
    telegram.say(1, "go")
    telegram.push("message", rb'{"chat":{"id":1},"from":{"id":1},"text":"\/stop@fake_bot"}')
    async with generating(bot(), api, seen := []):
        await until(lambda: seen == ["stopped: True", "/stop@fake_bot"])


async def test_an_earlier_stop_anothers_stop_and_other_words_end_nothing(telegram, bot, api):
    for user, text in [(7, "/stop"), (7, "go"), (8, "/stop"), (7, "/stopwatch"), (7, "a /stop")]:
        telegram.say(-1, text, user=user)
    async with generating(bot(), api, seen := []):
        await telegram.wait_for(-1, "so far")
        await anyio.sleep(0.6)
        assert seen == ["/stop"]
        telegram.say(-1, "/stop now", user=7)
        await until(lambda: "stopped: True" in seen)


async def test_a_handler_for_stop_does_not_wait_for_anothers_call_in_that_chat(telegram, bot):
    router, stopped = bot(), anyio.Event()

    @router.handler("generate", topic="message")
    async def generate(_: Message) -> None:
        await stopped.wait()

    @router.handler("stop", topic="message")
    async def stop(update: dict) -> None:
        if update["message"]["text"] == "/stop":
            stopped.set()

    telegram.say(1, "go")
    telegram.say(1, "/stop")
    async with router:
        await until(lambda: router.handlers["generate"].stats().acked == 2)
