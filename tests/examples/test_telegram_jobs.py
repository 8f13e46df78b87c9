import os
import subprocess
import sys
from collections import defaultdict

import anyio
import pytest

from examples import telegram_jobs
from examples.telegram_jobs import Summariser, in_words
from headrace.jobs import JobStatus
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


class HeldModel:
    """Answers a task only once the test allows it."""

    def __init__(self):
        self.allowed = defaultdict(anyio.Event)
        self.asked = []

    async def __call__(self, task, text):
        self.asked.append(text)
        await self.allowed[task].wait()
        return f"{task}({text})"

    def allow(self, *tasks):
        for task in tasks:
            self.allowed[task].set()


@pytest.fixture
def telegram():
    with FakeTelegram() as telegram:
        yield telegram


@pytest.fixture
def model():
    return HeldModel()


def bot_on(telegram, model, url="memory://"):
    updates = TelegramSubscriber(telegram.token, api_url=telegram.url)
    api = TelegramPublisher(telegram.token, api_url=telegram.url, chat_limit=None)
    return Summariser(updates, api, from_url(url), model)


def test_a_place_in_the_queue_is_put_into_words():
    status = JobStatus("id", "queued", None, 0, position=12, eta=170.0, result=None, error=None)
    assert in_words(status) == "12 ahead of you, about 3 minutes"


async def test_one_message_shows_each_stage_and_another_brings_the_result(telegram, model):
    async with bot_on(telegram, model).router:
        telegram.say(1, "text")
        await telegram.wait_for(1, "Summarising")
        model.allow("summarise")
        await telegram.wait_for(1, "Polishing")
        model.allow("polish")
        await telegram.wait_for(1, "polish(")
    assert telegram.texts(1) == ["Done", "polish(summarise(text))"]


async def test_the_result_comes_though_the_status_message_was_deleted(telegram, model):
    telegram.fail("editMessageText", 400, "Bad Request: message to edit not found", times=100)
    model.allow("summarise", "polish")
    async with bot_on(telegram, model).router:
        telegram.say(1, "text")
        assert await telegram.wait_for(1, "polish(") == "polish(summarise(text))"


async def test_cancel_ends_only_that_chats_jobs_whether_queued_or_running(telegram, model):
    async with bot_on(telegram, model).router:
        for chat in (1, 2, 3, 4):
            telegram.say(chat, "takes a worker")
            await telegram.wait_for(chat, "Summarising")
        for chat, answer in [(5, "You are next"), (6, "1 ahead of you")]:
            telegram.say(chat, f"from {chat}")
            await telegram.wait_for(chat, answer)

        telegram.say(5, "/cancel")
        await telegram.wait_for(6, "You are next")
        telegram.say(1, "/cancel")
        await telegram.wait_for(6, "Summarising")
        model.allow("summarise", "polish")
        for chat in (2, 3, 4, 6):
            await telegram.wait_for(chat, "polish(")
        telegram.say(6, "/cancel")
        await telegram.wait_for(6, "nothing to cancel")
    assert telegram.texts(1) == telegram.texts(5) == ["Cancelled"]
    assert "from 5" not in model.asked


async def test_bulk_work_waits_for_the_users_share_of_the_limit(telegram, model):
    bot = bot_on(telegram, model)
    for queue, text in [(bot.bulk, "bulk"), (bot.requests, "user")] * 4:
        await queue.submit(text)
    async with bot.router:
        await until(lambda: len(model.asked) == 8)
        # The first call may have found the limit free, with nobody else in line yet.
        assert model.asked[5:] == ["bulk"] * 3
        model.allow("summarise", "polish")


async def test_on_redis_a_restarted_bot_goes_on_with_the_same_message(telegram, model, own_redis):
    first = bot_on(telegram, model, own_redis.url)
    async with first.router:
        (worker := first.router.handlers["summaries"]).stop()
        await worker.wait_stopped()
        telegram.say(1, "text")
        await telegram.wait_for(1, "You are next")
    model.allow("summarise", "polish")
    async with bot_on(telegram, model, own_redis.url).router:
        await telegram.wait_for(1, "polish(")
    assert telegram.texts(1) == ["Done", "polish(summarise(text))"]


def test_without_a_token_the_bot_talks_to_the_fake():
    ours = ("TELEGRAM_", "HEADRACE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, telegram_jobs.__file__]
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "chat 1 < In short: Water turns the wheel." in output
    assert "chat 2 ~ Cancelled" in output
