import os
import subprocess
import sys

import anyio
import pytest
from aiogram import Dispatcher

from examples import telegram_aiogram, telegram_bot
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

NO_TOKEN = {name: value for name, value in os.environ.items() if not name.startswith("TELEGRAM_")}


def output_of(example):
    command = [sys.executable, example.__file__]
    result = subprocess.run(command, env=NO_TOKEN, capture_output=True, text=True, check=True)
    return result.stdout.splitlines()


def test_without_a_token_the_bot_answers_past_a_flood_and_goes_on_after_a_restart():
    other, *flood = [line for line in output_of(telegram_bot) if line.startswith("chat")]
    assert other == "chat 2 < 1 word(s) in: my_file*.txt"
    assert 2 <= len(flood) < 150
    for number, line in enumerate(flood, 1):
        assert line == f"chat 1 < 3 word(s) in: forwarded message #{number}."


def test_the_aiogram_bot_keeps_its_conversation_in_order():
    said = [line for line in output_of(telegram_aiogram) if line.startswith("chat")]
    assert said == ["chat 1 < What is your name?", "chat 1 < Hello, Ada!"]


@pytest.mark.anyio
async def test_with_a_token_the_bot_runs_until_it_is_stopped(sqlite_url):
    with FakeTelegram() as telegram:
        env = NO_TOKEN | {"TELEGRAM_TOKEN": telegram.token, "TELEGRAM_API_URL": telegram.url}
        env["SPOOL_URL"] = sqlite_url
        command = [sys.executable, telegram_bot.__file__]
        async with await anyio.open_process(command, env=env, stdout=None, stderr=None) as bot:
            telegram.say(1, "two words")
            await telegram.wait_for(1, "2 word(s)", timeout=60)
            await until(lambda: not telegram.unconfirmed)
            bot.terminate()
        assert bot.returncode == 0


@pytest.mark.anyio
async def test_an_aiogram_handler_that_fails_is_called_again(sqlite_url):
    dispatcher, failures = Dispatcher(), [ConnectionError()]

    @dispatcher.message()
    async def flaky(message):
        if failures:
            raise failures.pop()
        return message.answer("at last")

    with FakeTelegram() as telegram:
        telegram.say(1, "hello")
        where = telegram.token, telegram.url, sqlite_url
        async with telegram_aiogram.on_headrace(dispatcher, *where):
            await telegram.wait_for(1)
        assert telegram.texts(1) == ["at last"]
