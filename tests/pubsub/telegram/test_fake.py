"""The fake behaves as the Bot API server does, and aiogram's own polling agrees."""

import anyio
import httpx
import pytest
import uvicorn
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramForbiddenError, TelegramRetryAfter
from aiogram.types import BufferedInputFile, CallbackQuery, Message
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from headrace.pubsub.telegram import File, TelegramError
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


def aiogram_bot(telegram):
    return Bot(telegram.token, AiohttpSession(api=TelegramAPIServer.from_base(telegram.url)))


@pytest.fixture
async def poll(telegram):
    """Gives the ids that getUpdates shows, or its error's code."""

    async def get_updates(**params):
        url = f"{telegram.url}/bot{telegram.token}/getUpdates"
        answer = (await client.get(url, params=params)).json()
        return answer.get("error_code") or [update["update_id"] for update in answer["result"]]

    async with httpx.AsyncClient(timeout=60, trust_env=False) as client:
        yield get_updates


async def test_aiogram_polls_it_and_answers(telegram):
    dispatcher = Dispatcher()

    @dispatcher.message()
    async def echo(message: Message):
        draft = await message.answer("…")
        await draft.edit_text(message.text)

    @dispatcher.callback_query()
    async def pressed(query: CallbackQuery):
        await query.answer()
        await query.message.answer(query.data)

    async with anyio.create_task_group() as tasks:
        bot = aiogram_bot(telegram)
        tasks.start_soon(lambda: dispatcher.start_polling(bot, handle_signals=False))
        telegram.say(1, "/hello")
        telegram.press(-2, "pressed")
        await telegram.wait_for(1, "/hello")
        await telegram.wait_for(-2, "pressed")
        await until(lambda: not telegram.unconfirmed)
        await dispatcher.stop_polling()
    assert telegram.texts(1) == ["/hello"]


async def test_aiogram_understands_its_errors():
    with FakeTelegram(flood_control=True) as telegram:
        telegram.block(1)
        async with aiogram_bot(telegram) as bot:
            with pytest.raises(TelegramForbiddenError):
                await bot.send_message(1, "hello")
            with pytest.raises(TelegramRetryAfter):  # noqa: PT012
                for _ in range(21):
                    await bot.send_message(-1, "hello")


async def test_only_an_offset_confirms_and_100_are_shown(telegram, poll):
    for _ in range(150):
        telegram.say(1, "hello")
    assert await poll(limit=500, timeout=50) == list(range(100, 200))
    assert await poll(offset=9999, limit=2) == [100, 101]
    assert await poll(offset=240) == list(range(240, 250))
    assert await poll(offset=-1) == [249]


async def test_the_same_offset_again_at_once_shows_one_update(telegram, poll):
    telegram.say(1, "hello")
    telegram.say(1, "hello")
    assert await poll(offset=100) == [100, 101]
    await until(lambda: is_throttled(poll))
    await anyio.sleep(0.5)
    assert await poll(offset=100) == [100, 101]


async def is_throttled(poll):
    return await poll(offset=100) == [100]


async def test_the_older_of_two_waiting_polls_fails(telegram, poll):
    answers = {}

    async def wait(name):
        answers[name] = await poll(timeout=50)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait, "older")
        await until(lambda: telegram.calls("getUpdates"))
        tasks.start_soon(wait, "newer")
        await until(lambda: answers)
        telegram.say(1, "hello")
    assert answers == {"older": 409, "newer": [100]}


async def test_aiogram_uploads_a_file_and_downloads_it_again(telegram):
    content = b"\r\n" + bytes(range(256)) * 1000
    async with aiogram_bot(telegram) as bot:
        sent = await bot.send_document(1, BufferedInputFile(content, "отчёт 1.pdf"), caption="hi")
        assert (await bot.download(sent.document)).read() == content
    assert (telegram.files(1), telegram.texts(1)) == ([("отчёт 1.pdf", content)], ["hi"])


@pytest.mark.parametrize(
    ("params", "refusal"),
    [
        ({"text": "Done.", "parse_mode": "MarkdownV2"}, "Character '.' is reserved"),
        ({"text": "*a _b* c_", "parse_mode": "MarkdownV2"}, "Can't find end"),
        ({"text": "*a* `1.5` [b](https://a.b/c_d)\n>q||", "parse_mode": "MarkdownV2"}, None),
        ({"text": "my_file", "parse_mode": "Markdown"}, "byte offset 2"),
        ({"text": "`my_file` *a_b*.", "parse_mode": "Markdown"}, None),
        ({"text": "a<br>b", "parse_mode": "HTML"}, 'Unsupported start tag "br"'),
        ({"text": "1 < 2", "parse_mode": "HTML"}, "can't parse entities"),
        ({"text": "<b><i>a</b></i>", "parse_mode": "HTML"}, "Unmatched end tag"),
        ({"text": "&lt;" * 4096, "parse_mode": "HTML"}, None),
        ({"text": "<b>a</b>" * 4096 + " ", "parse_mode": "HTML"}, "text is too long"),
        ({"reply_markup": {"inline_keyboard": [[{"text": "a", "url": None}]]}}, 'Field "url"'),
        ({"reply_markup": '{"keyboard": [], "selective": null}'}, 'Field "selective"'),
    ],
)
def test_it_refuses_what_telegram_refuses(params, refusal, telegram):
    url = f"{telegram.url}/bot{telegram.token}/sendMessage"
    answer = httpx.post(url, json={"chat_id": 1, "text": "a"} | params, trust_env=False, timeout=60)
    assert answer.status_code == (400 if refusal else 200)
    assert (refusal or "") in answer.json().get("description", "")


@pytest.mark.parametrize(
    ("method", "params", "refusal"),
    [
        ("sendDocument", {"document": File(b"", "empty")}, "must be non-empty"),
        ("sendDocument", {"document": "unknown"}, "wrong remote file identifier"),
        ("sendDocument", {}, "there is no document"),
        ("sendPhoto", {"photo": File(b"1", "a"), "caption": "a" * 1025}, "caption is too long"),
        ("sendMediaGroup", {"media": [{"type": "photo", "media": File(b"1", "a")}] * 11}, "10"),
        ("sendMessage", {"text": "a" * 4097}, "message is too long"),
        ("sendMessage", {"text": "a", "chat_id": "nobody"}, "chat not found"),
        ("editMessageText", {"message_id": 9, "text": "a"}, "to edit not found"),
        ("deleteMessage", {"message_id": 9}, "to delete not found"),
    ],
)
async def test_a_refused_call_leaves_nothing_in_the_chat(
    method, params, refusal, telegram, publisher
):
    async with publisher() as api:
        with pytest.raises(TelegramError, match=f"400 Bad Request: .*{refusal}"):
            await api.call(method, **{"chat_id": 1} | params)
    assert (telegram.texts(1), telegram.files(1)) == ([], [])


async def test_it_delivers_to_a_webhook_in_each_chats_order_until_it_is_accepted(
    telegram, publisher
):
    posts, opened = [], anyio.Event()

    async def receive(request):
        message = (await request.json())["message"]
        assert request.headers["x-telegram-bot-api-secret-token"] == "secret"
        accepted = message["text"] != "first" or opened.is_set()
        posts.append((message["text"], accepted))
        return Response(status_code=200 if accepted else 503, headers={"Retry-After": "1"})

    app, port = Starlette(routes=[Route("/hook", receive, methods=["POST"])]), free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None))
    for chat, text in [(1, "first"), (1, "second"), (2, "other chat")]:
        telegram.say(chat, text)
    async with publisher() as api, anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve)
        await until(lambda: server.started)
        await api.call("setWebhook", url=f"http://127.0.0.1:{port}/hook", secret_token="secret")
        await until(lambda: posts.count(("first", False)) > 1 and telegram.unconfirmed == 2)
        assert "503" in (await api.call("getWebhookInfo"))["last_error_message"]
        opened.set()
        await until(lambda: not telegram.unconfirmed)
        server.should_exit = True
    assert [text for text, accepted in posts if accepted] == ["other chat", "first", "second"]


async def test_a_wait_that_fails_shows_what_the_chat_has(telegram, publisher):
    async with publisher() as api:
        await api.call("sendMessage", chat_id=7, text="coffee")
    with pytest.raises(TimeoutError, match=r"chat 7 got no message with 'tea'.*\['coffee'\]"):
        await telegram.wait_for(7, "tea", timeout=0.01)
