import os
import re
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from headrace import HeadraceError, Message, Reject, Router, consume, in_processes
from headrace.middlewares import Filter
from headrace.pubsub import from_url
from headrace.pubsub.telegram import by_kind, chat_and_user, reply
from tests.support.waiting import drained, until

CHAT, USER = {"id": -1001234567890}, {"id": 7}
BOTH = ("-1001234567890", "7")


def update(kind="message", **content):
    return Message.of({"update_id": 1, kind: content or {"chat": USER}})


def sent(*args, **params):
    return [message.json() for message in reply(*args, **params)]


def units(text):
    return len(text.encode("utf-16-le")) // 2


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("kind", "content", "keys"),
    [
        ("message", {"chat": CHAT, "from": USER}, BOTH),
        ("edited_message", {"chat": USER, "from": USER}, BOTH[1:]),
        ("channel_post", {"chat": CHAT}, BOTH[:1]),
        ("callback_query", {"from": USER, "message": {"chat": CHAT, "from": {"id": 1}}}, BOTH),
        ("callback_query", {"from": USER, "inline_message_id": "x"}, BOTH[1:]),
        ("inline_query", {"from": USER}, BOTH[1:]),
        ("chat_join_request", {"chat": CHAT, "from": USER, "user_chat_id": 7}, BOTH),
        ("chat_boost", {"chat": CHAT, "boost": {"source": {"source": "x", "user": USER}}}, BOTH),
        ("removed_chat_boost", {"chat": CHAT, "source": {"source": "x", "user": USER}}, BOTH),
        ("poll_answer", {"voter_chat": CHAT}, BOTH[:1]),
        ("poll_answer", {"user": USER}, BOTH[1:]),
        ("business_connection", {"user_chat_id": 8, "user": USER}, ("8", "7")),
        ("poll", {"id": "1"}, ()),
        ("stopped_message_generation", {"chat": USER, "draft_id": 1}, ()),
    ],
)
async def test_each_kind_has_its_keys(kind, content, keys, telegram, subscriber):
    telegram.push(kind, content)
    async with subscriber() as updates, consume(updates, kind) as messages:
        message = await anext(messages)
    assert message.key == (keys[0] if keys else None)
    assert chat_and_user(message) == chat_and_user(Message(message.payload)) == keys


def test_a_reply_is_plain_text_to_the_same_chat():
    [message] = reply(update(), "a_b")
    assert (message.to, message.json()) == ("sendMessage", {"chat_id": 7, "text": "a_b"})


def test_a_reply_stays_in_its_forum_topic_unless_sent_elsewhere():
    place = {"chat": CHAT, "is_topic_message": True, "message_thread_id": 3}
    for message in (update(**place), update("callback_query", message=place)):
        assert sent(message, "hi")[0]["message_thread_id"] == 3
        assert sent(message, "hi", chat_id=9) == [{"chat_id": 9, "text": "hi"}]


def test_a_models_unset_fields_are_left_out():
    class Button(BaseModel):
        text: str
        url: str | None = None

    [params] = sent(update(), "hi", reply_markup={"keyboard": [[Button(text="OK")]]})
    assert params["reply_markup"] == {"keyboard": [[{"text": "OK"}]]}


@pytest.mark.parametrize(
    ("message", "text", "advice"),
    [
        (update(), " \n", "return None"),
        (update(), 5, "must be a string"),
        (update().json(), "hi", "second parameter"),
        (update("poll", id="1"), "hi", "pass chat_id"),
        (Message("{}"), "hi", "not a Telegram update"),
    ],
)
def test_a_reply_that_cannot_be_sent_says_why(message, text, advice):
    with pytest.raises(HeadraceError, match=advice):
        reply(message, text)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "😀", "я ", "b\n"]), st.integers(1, 5000)), min_size=1)
)
def test_the_parts_of_a_text_fit_and_lose_no_word(runs):
    text = "".join(unit * count for unit, count in runs)
    parts = [params["text"] for params in sent(update(), text)]
    assert "".join(parts).strip() == text.strip()
    assert all(units(part) <= 4096 and part.strip() for part in parts)


def test_a_text_is_cut_at_a_paragraph_with_the_quote_first_and_the_buttons_last():
    text = "a" * 3000 + "\n\n" + "b " * 1000
    first, last = sent(update(), text, reply_parameters={"message_id": 1}, reply_markup={})
    assert first == {"chat_id": 7, "text": text[:3002], "reply_parameters": {"message_id": 1}}
    assert last == {"chat_id": 7, "text": text[3002:], "reply_markup": {}}


def test_entities_move_with_their_text():
    parts = sent(update(), "😀" * 3000, entities=[{"type": "bold", "offset": 4000, "length": 200}])
    spans = [(e["offset"], e["length"]) for part in parts for e in part["entities"]]
    assert spans == [(4000, 96), (0, 104)]


@pytest.mark.parametrize(
    ("mode", "opening", "unit", "closing"),
    [
        ("HTML", '<b><a href="tg://user?id=7">', "&lt;", "</a></b>"),
        ("MarkdownV2", "*||", r"\.", "||*"),
        ("MarkdownV2", "__[", "x", "](tg://user?id=7)__"),
        ("MarkdownV2", "```python\n", "*", "```"),
        ("Markdown", "*", "_", "*"),
    ],
)
def test_markup_is_closed_at_a_cut_and_opened_again(mode, opening, unit, closing):
    text = "x" * 2096 + opening + unit * 3000 + closing
    assert [part["text"] for part in sent(update(), text, parse_mode=mode)] == [
        "x" * 2096 + opening + unit * 2000 + closing,
        opening + unit * 1000 + closing,
    ]


@pytest.mark.parametrize("text", ["<i>x</i>" * 4096, "<b>" + "x" * 5000, "</b><b>" + "x" * 5000])
def test_markup_that_fits_or_is_broken_is_left_whole(text):
    assert [part["text"] for part in sent(update(), text, parse_mode="HTML")] == [text]


@settings(max_examples=50)
@given(
    st.text("*_`[]()\\|~<>/&;x\n", max_size=30), st.sampled_from(["HTML", "Markdown", "MarkdownV2"])
)
def test_no_markup_loses_text(noise, mode):
    parts = sent(update(), f"{'я' * 4090}{noise}{'я' * 100}", parse_mode=mode)
    assert sum(len(re.findall("я", part["text"])) for part in parts) == 4190


@pytest.mark.anyio
async def test_by_kind_rejects_what_is_no_update():
    with pytest.raises(Reject):
        await by_kind("tg")(Message("hello"))


@pytest.fixture(params=["redis", "kafka"])
def broker(request):
    """Makes backends on a real broker."""
    options = {"create_topics": True} if request.param == "kafka" else {}
    return partial(from_url, request.getfixturevalue(f"{request.param}_url"), **options)


@pytest.mark.anyio
async def test_behind_a_relay_the_same_handler_answers(telegram, bot, publisher, broker, topic):
    relay, workers, stuck = bot(), Router("workers", bus := broker()), True
    relay.add_handler("relay", by_kind(topic), topic="*", publisher=broker())

    @workers.handler("echo", topic=f"{topic}.message", publisher=publisher(), group=topic)
    async def echo(message: Message) -> list[Message]:
        if stuck and message.key == "1":
            message.nack(0.05)
        return reply(message, message.uuid)

    for chat in range(1, 151):
        telegram.say(chat, "hello")
    async with relay, workers:
        assert await telegram.wait_for(150) == "4242:249"
        await until(lambda: not telegram.unconfirmed)
        stuck = False
        await drained(bus, f"{topic}.message", topic)
    assert telegram.texts(1) == ["4242:100"]


def answer_with_pid(update: dict, message: Message) -> list[Message]:
    return reply(message, f"{update['message']['text']} {os.getpid()}")


@pytest.mark.anyio
async def test_worker_processes_reply_to_what_a_filter_lets_through(telegram, bot, publisher):
    router, asked = bot(), []

    def wanted(message):
        asked.append(message.uuid)
        return message.json()["message"]["text"] != "spam"

    work = in_processes(answer_with_pid, workers=2)
    router.add_handler("work", work, topic="*", publisher=publisher(), middlewares=[Filter(wanted)])
    for text in ("one", "spam", "two", "three"):
        telegram.say(1, text)
    async with router:
        await until(lambda: router.handlers["work"].stats().acked == 4, timeout=60)
    texts, pids = zip(*map(str.split, telegram.texts(1)), strict=True)
    assert (texts, len(asked)) == (("one", "two", "three"), 4)
    assert str(os.getpid()) not in pids
