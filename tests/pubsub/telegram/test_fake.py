"""The fake behaves as the Bot API server does, and aiogram's own polling agrees."""

import anyio
import httpx
import pytest
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramForbiddenError, TelegramRetryAfter
from aiogram.types import CallbackQuery, Message

from headrace.pubsub.telegram.testing import FakeTelegram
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
