"""Where `reply` sends an answer. aiogram's types check each call."""

import re

import pytest
from aiogram import methods

from headrace import Message, Reject
from headrace.pubsub.telegram import TelegramError, reply

GROUP, USER, BOT = {"id": -5}, {"id": 7}, {"id": 4242}
WRITTEN = {"chat": GROUP, "from": USER}
TOPIC = {"is_topic_message": True, "message_thread_id": 3}
DIRECT = {"chat": GROUP | {"is_direct_messages": True}, "direct_messages_topic": {"topic_id": 9}}
EPHEMERAL = {"message_id": 0, "ephemeral_message_id": 11}
TO_GROUP, TO_USER = {"chat_id": -5}, {"chat_id": 7}
IN_TOPIC = TO_GROUP | {"message_thread_id": 3}
AS_BUSINESS = TO_USER | {"business_connection_id": "b"}
PRIVATELY = {
    "ephemeral_message_parameters": {"receiver_user_id": 7},
    "reply_parameters": {"ephemeral_message_id": 11},
}


def update(kind, content):
    return Message.of({"update_id": 1, kind: content})


def button(under):
    return {"id": "q", "from": USER, "message": {"chat": GROUP, "from": BOT} | under}


ADDRESSES = [
    ("message", WRITTEN, TO_GROUP),
    ("message", WRITTEN | {"message_thread_id": 3}, TO_GROUP),
    ("message", WRITTEN | TOPIC, IN_TOPIC),
    ("message", {"chat": USER} | TOPIC, IN_TOPIC | TO_USER),
    ("message", DIRECT, TO_GROUP | {"direct_messages_topic_id": 9}),
    ("message", WRITTEN | EPHEMERAL, TO_GROUP | PRIVATELY),
    ("message", WRITTEN | EPHEMERAL | TOPIC, IN_TOPIC | PRIVATELY),
    ("edited_message", DIRECT | TOPIC, TO_GROUP | {"direct_messages_topic_id": 9}),
    ("callback_query", button(TOPIC), IN_TOPIC),
    ("callback_query", button(DIRECT), TO_GROUP | {"direct_messages_topic_id": 9}),
    (
        "callback_query",
        button(EPHEMERAL),
        TO_GROUP
        | {"ephemeral_message_parameters": {"receiver_user_id": 7, "callback_query_id": "q"}},
    ),
    ("callback_query", button({"chat": USER, "business_connection_id": "b"}), AS_BUSINESS),
    ("callback_query", {"id": "q", "from": USER, "inline_message_id": "i"}, TO_USER),
    ("business_connection", {"id": "b", "user": USER, "user_chat_id": 7}, TO_USER),
    (
        "stopped_message_generation",
        {"chat": GROUP, "draft_id": 1, "message_thread_id": 3},
        IN_TOPIC,
    ),
    *(
        (kind, {"chat": USER, "business_connection_id": "b"}, AS_BUSINESS)
        for kind in ("business_message", "edited_business_message", "deleted_business_messages")
    ),
    *(
        (kind, {"chat": GROUP}, TO_GROUP)
        for kind in re.findall(
            r"\w+",
            "channel_post edited_channel_post message_reaction message_reaction_count chat_member "
            "my_chat_member chat_join_request chat_boost removed_chat_boost",
        )
    ),
    *(
        (kind, {"id": "1", "from": USER}, TO_USER)
        for kind in re.findall(
            r"\w+",
            "inline_query chosen_inline_result shipping_query pre_checkout_query "
            "purchased_paid_media",
        )
    ),
    *((kind, {"user": USER}, TO_USER) for kind in ("poll_answer", "managed_bot", "subscription")),
]


@pytest.mark.parametrize(("kind", "content", "address"), ADDRESSES)
def test_an_answer_is_addressed_as_the_bot_api_requires(kind, content, address):
    [answer] = reply(update(kind, content), "hi")
    assert (answer.to, answer.json()) == ("sendMessage", address | {"text": "hi"})
    assert not methods.SendMessage(**answer.json()).model_extra


def test_every_part_of_an_ephemeral_answer_is_private():
    parts = reply(update("message", WRITTEN | EPHEMERAL), "secret " * 1000)
    assert [part.json().items() >= PRIVATELY.items() for part in parts] == [True, True]


def test_a_guest_message_gets_one_answer_through_its_query():
    guest = update("guest_message", WRITTEN | {"guest_query_id": "g"})
    keyboard = {"inline_keyboard": [[{"text": "OK", "callback_data": "ok"}]]}
    [answer] = reply(guest, "<b>hi</b>", parse_mode="HTML", reply_markup=keyboard)
    call = methods.AnswerGuestQuery(**answer.json())
    content = call.result.input_message_content
    assert (answer.to, call.guest_query_id) == ("answerGuestQuery", "g")
    assert (content.message_text, content.parse_mode) == ("<b>hi</b>", "HTML")
    assert call.result.reply_markup.inline_keyboard[0][0].text == "OK"
    with pytest.raises(Reject, match="shorten it"):
        reply(guest, "word " * 1000)


@pytest.mark.anyio
async def test_a_channels_direct_messages_need_their_topic(telegram, publisher):
    telegram.push("message", DIRECT)
    async with publisher() as api:
        with pytest.raises(TelegramError, match="topic"):
            await api.call("sendMessage", chat_id=-5, text="lost")
        await api.publish("sendMessage", *reply(update("message", DIRECT), "found"))
    assert telegram.texts(-5) == ["found"]
