"""What a call carries, and what its caller learns when Telegram refuses it."""

import io
import pickle
import threading

import pytest
from aiogram.types import (
    BufferedInputFile,
    InlineKeyboardButton,
    InlineKeyboardMarkup,
    InputMediaPhoto,
    LinkPreviewOptions,
)

from headrace import ArgumentTypeError, Backoff, BrokerError, Message, PublishError, Router
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import File, TelegramError
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

EVERY_BYTE = b"\r\n--" + bytes(range(256)) + b"\r\n"
KEYBOARD = InlineKeyboardMarkup(
    inline_keyboard=[[InlineKeyboardButton(text="OK", callback_data="ok")]]
)
AS_SENT = {"inline_keyboard": [[{"text": "OK", "callback_data": "ok"}]]}


def text(chat, words="hello", **params):
    return Message.of({"chat_id": chat, "text": words, **params}, to="sendMessage")


async def test_a_refusal_has_telegrams_code_and_words_and_is_still_a_publish_error(
    telegram, publisher
):
    telegram.block(1)
    telegram.fail("getMe", 502, "Bad Gateway", times=3)
    async with publisher() as api:
        with pytest.raises(PublishError) as blocked:
            await api.call("sendMessage", chat_id=1, text="hi")
        with pytest.raises(PublishError) as broken:
            await api.publish("sendMessage", text(2, "1.5", parse_mode="MarkdownV2"))
        with pytest.raises(PublishError) as down:
            await api.call("getMe")
        telegram.token = "4242:another"
        with pytest.raises(BrokerError) as revoked:
            await api.check_connection()
    errors = [pickle.loads(pickle.dumps(e.value)) for e in (blocked, broken, down)]
    errors.append(revoked.value)
    assert all(isinstance(error, TelegramError) for error in errors)
    assert [error.code for error in errors] == [403, 400, 502, 401]
    assert [error.permanent for error in errors] == [True, True, False, True]
    assert errors[0].description == "Forbidden: bot was blocked by the user"


async def test_on_blocked_hears_of_each_lost_chat_in_the_callers_thread(telegram, publisher):
    heard = []

    async def on_blocked(chat_id):
        heard.append((chat_id, threading.current_thread()))

    telegram.block(1)
    telegram.block(-2)
    telegram.fail("copyMessage", 403, "Forbidden: bot was kicked from the channel chat")
    async with publisher(on_blocked=on_blocked) as api:
        await api.priority(-1).publish("sendMessage", text(1), text(3))
        with pytest.raises(TelegramError):
            await api.call("sendMessage", chat_id="-2", text="hi")
        with pytest.raises(TelegramError):
            await api.call("copyMessage", chat_id=3, from_chat_id=-9, message_id=1)
    assert heard == [(1, threading.current_thread()), (-2, threading.current_thread())]


async def test_a_failing_on_blocked_is_logged_and_stops_nothing(telegram, publisher, logs):
    telegram.block(1)
    async with publisher(on_blocked=lambda chat_id: 1 / 0) as api:
        await api.publish("sendMessage", text(1), text(2))
    assert (len(lines(logs, "on_blocked failed")), telegram.texts(2)) == (1, ["hello"])


NOT_A_MEMBER = "Forbidden: bot is not a member of the channel chat"


@pytest.mark.parametrize(
    ("method", "params", "description"),
    [
        ("sendMessage", {"chat_id": 1}, ""),
        ("sendMessage", {"chat_id": 1}, "Access denied by the gateway"),
        ("approveChatJoinRequest", {"chat_id": -1, "user_id": 7}, "Forbidden: user is deactivated"),
        ("sendGift", {"chat_id": 1, "user_id": 7}, "Forbidden: user is deactivated"),
        ("sendMessage", {"chat_id": -1}, "Forbidden: not enough rights to send text messages"),
        ("sendMessage", {"chat_id": -1, "reply_parameters": {"chat_id": -2}}, NOT_A_MEMBER),
        ("forwardMessage", {"chat_id": -1, "from_chat_id": -2}, NOT_A_MEMBER),
    ],
)
async def test_on_blocked_does_not_hear_of_a_403_that_is_not_that_chats(
    method, params, description, telegram, publisher
):
    telegram.fail(method, 403, description, times=3)
    async with publisher(on_blocked=(heard := []).append) as api:
        with pytest.raises(TelegramError):
            await api.call(method, **params)
    assert not heard


@pytest.mark.parametrize(
    ("code", "description"),
    [
        (400, "Logged out"),
        (400, "Bad Request: FROZEN_METHOD_INVALID"),
        (400, "Bad Request: too Many Requests: retry after 8"),
        (403, "Access denied by the gateway"),
        (408, "Request Timeout"),
        (421, "Misdirected Request: forbidden token specified"),
    ],
)
async def test_a_refusal_of_the_whole_bot_is_an_outage(code, description, telegram, publisher):
    telegram.fail("sendMessage", code, description)
    async with publisher() as api:
        with pytest.raises(PublishError) as refused:
            await api.publish("sendMessage", message := text(1))
    assert (refused.value.permanent, refused.value.unsent) == (False, [message])


async def test_a_users_text_in_a_refusal_does_not_change_its_meaning(telegram, publisher):
    async with publisher() as api:
        with pytest.raises(PublishError, match="frozen_") as refused:
            await api.publish("sendMessage", text(1, "<frozen_>", parse_mode="HTML"))
    assert refused.value.permanent


async def test_the_parts_of_a_text_before_a_refused_one_are_sent_once(telegram, publisher):
    message = text(1, "word " * 1000 + "1.5", parse_mode="MarkdownV2")
    async with publisher() as api:
        for _ in range(3):
            with pytest.raises(TelegramError):
                await api.publish("sendMessage", message)
    assert len(telegram.texts(1)) == 1


async def test_the_replies_before_one_that_met_an_outage_are_sent_once(telegram, publisher):
    router = Router("bot", bus := MemoryPubSub())
    photo = Message.of({"chat_id": 1, "photo": "https://example.com/a.jpg"}, to="sendPhoto")
    options = {"publisher": publisher(), "redelivery": Backoff(0.01, 0.01)}
    router.add_handler("three", lambda _: [text(1), photo, text(1, "last")], topic="in", **options)
    telegram.fail("sendPhoto", 400, "Logged out", times=2)
    async with router:
        await bus.publish("in", Message())
        await telegram.wait_for(1, "last")
    assert (telegram.texts(1), len(telegram.files(1))) == (["hello", "last"], 1)


async def test_equal_replies_to_other_updates_and_direct_publishes_are_all_sent(
    telegram, publisher
):
    bus, api, same = MemoryPubSub(), publisher(), text(1)
    router = Router("bot", bus)
    router.add_handler("same", lambda _: text(2), topic="in", publisher=api)
    async with router:
        for count in (1, 2):
            await api.publish("sendMessage", same)
            await bus.publish("in", Message())
            await until(lambda count=count: len(telegram.texts(2)) == count)
            with pytest.raises(TelegramError):
                await api.publish("sendMessage", text(1, " "))
    assert telegram.texts(1) == ["hello", "hello"]


async def test_a_call_that_names_a_message_does_not_follow_its_group(telegram, publisher):
    telegram.migrate(-5, -100)
    async with publisher() as api:
        number = (await api.call("sendMessage", chat_id=-100, text="kept"))["message_id"]
        old = {"chat_id": -5, "message_id": number}
        await api.publish("deleteMessage", Message.of(old))
        with pytest.raises(TelegramError, match="upgraded"):
            await api.call("editMessageText", text="spoilt", **old)
        await api.call("sendMessage", chat_id=-5, text="moved", reply_parameters=old)
    assert telegram.texts(-100) == ["kept", "moved"]
    assert telegram.calls("sendMessage")[-1].params == {"chat_id": -100, "text": "moved"}


async def test_aiograms_models_are_sent_without_what_is_unset(telegram, publisher):
    preview = LinkPreviewOptions(is_disabled=True)
    async with publisher() as api:
        await api.publish("sendMessage", text(1, reply_markup=KEYBOARD))
        await api.call(
            "sendMessage", chat_id=1, text="hi", reply_markup=KEYBOARD, link_preview_options=preview
        )
    published, called = (call.params for call in telegram.calls("sendMessage"))
    assert published["reply_markup"] == called["reply_markup"] == AS_SENT
    assert called["link_preview_options"] == {"is_disabled": True}


async def test_a_file_is_uploaded_whole_after_a_failed_try(telegram, publisher, tmp_path):
    (path := tmp_path / "отчёт 1.pdf").write_bytes(EVERY_BYTE)
    telegram.fail("sendDocument", 502)
    async with publisher() as api:
        for file in (File(EVERY_BYTE, "a.pdf"), File(path), File(str(path), "b.pdf")):
            sent = await api.call(
                "sendDocument", chat_id=1, document=file, caption='"7"', reply_markup=KEYBOARD
            )
        await api.call("sendDocument", chat_id=1, document=sent["document"]["file_id"])
    names = ["a.pdf", path.name, "b.pdf", "b.pdf"]
    assert telegram.files(1) == [(name, EVERY_BYTE) for name in names]
    assert telegram.texts(1) == ['"7"'] * 3


async def test_an_album_mixes_uploads_and_addresses(telegram, publisher):
    media = [{"type": "photo", "media": File(b"%d" % n, f"{n}.jpg")} for n in (1, 2)]
    media.append(InputMediaPhoto(media="https://example.com/3.jpg"))
    async with publisher() as api:
        assert len(await api.call("sendMediaGroup", chat_id=1, media=media)) == 3
    assert [file.data for file in telegram.files(1)] == [b"1", b"2", b""]


@pytest.mark.parametrize("document", [b"%PDF", io.BytesIO(b"%PDF"), BufferedInputFile(b"%", "a")])
async def test_bare_content_is_refused_with_the_cure(document, telegram, publisher):
    async with publisher() as api:
        with pytest.raises(ArgumentTypeError, match=r"File\(data_or_path, name\)"):
            await api.call("sendDocument", chat_id=1, document=document)
    assert not telegram.calls("sendDocument")


async def test_bytes_in_a_payload_and_a_missing_file_fail_for_good(publisher, tmp_path):
    async with publisher() as api:
        with pytest.raises(PublishError, match=r"wrong remote file.*File\(") as encoded:
            await api.publish("sendDocument", Message.of({"chat_id": 1, "document": b"%PDF"}))
        with pytest.raises(PublishError, match=r"gone\.pdf") as missing:
            await api.call("sendDocument", chat_id=1, document=File(tmp_path / "gone.pdf"))
    assert (encoded.value.permanent, missing.value.permanent) == (True, True)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda _: File(b"data"), "needs a name"),
        (lambda _: File(io.BytesIO(), "a"), "bytes or a path"),
        (lambda publisher: publisher().priority("low"), "whole number"),
        (lambda publisher: publisher(on_blocked=lambda: None), r"must take \(chat_id\)"),
        (lambda publisher: publisher(redis=6379), "URL"),
    ],
)
def test_a_wrong_argument_is_named(make, advice, publisher):
    with pytest.raises(ArgumentTypeError, match=advice):
        make(publisher)
