import os
import subprocess
import sys
from collections import defaultdict

import anyio
import pytest

from examples import telegram_jobs
from examples.telegram_jobs import DAY, HELP, in_words, summariser
from headrace.jobs import JobQueue, JobStatus
from headrace.pubsub import from_url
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


@pytest.fixture
def bot(telegram, model):
    """Makes the bot's router. Chat 9 pays."""
    where = telegram.token, telegram.url
    return lambda bus: summariser(*where, bus, {9}, model, chat_limit=None)


@pytest.fixture
def memory():
    return from_url("memory://")


@pytest.fixture(params=["sqlite", "redis"])
def spool_url(request):
    if request.param == "redis":
        return request.getfixturevalue("own_redis").url
    return request.getfixturevalue("sqlite_url")


async def send(telegram, chat, *texts):
    """Returns once the bot has taken them, which its answer to a later command shows."""
    answers = telegram.texts(chat).count(HELP)
    for text in (*texts, "/help"):
        telegram.say(chat, text)
    await until(lambda: telegram.texts(chat).count(HELP) > answers)


async def occupy_the_workers(telegram):
    for chat in (1, 2):
        telegram.say(chat, "takes a worker")
        await telegram.wait_for(chat, "Summarising")


def test_a_place_in_the_queue_is_put_into_words():
    status = JobStatus("id", "queued", None, 0, position=12, eta=170.0, result=None, error=None)
    assert in_words(status) == "12 ahead of you, about 3 minutes"


async def test_one_message_shows_each_stage_and_another_brings_the_result(
    telegram, model, bot, sqlite_url
):
    async with bot(from_url(sqlite_url)):
        telegram.say(1, "text")
        await telegram.wait_for(1, "Summarising")
        model.allow("summarise")
        await telegram.wait_for(1, "Polishing")
        model.allow("polish")
        await telegram.wait_for(1, "polish(")
    assert telegram.texts(1) == ["Done", "polish(summarise(text))"]


async def test_the_result_comes_though_the_status_message_was_deleted(telegram, model, bot, memory):
    telegram.fail("editMessageText", 400, "Bad Request: message to edit not found", times=100)
    model.allow("summarise", "polish")
    async with bot(memory):
        telegram.say(1, "text")
        assert await telegram.wait_for(1, "polish(") == "polish(summarise(text))"


async def test_a_paying_user_goes_first_and_the_others_take_turns(telegram, model, bot, sqlite_url):
    async with bot(from_url(sqlite_url)):
        await occupy_the_workers(telegram)
        await send(telegram, 3, "flood 1", "flood 2", "flood 3")
        await send(telegram, 4, "modest")
        await send(telegram, 9, "paid")
        await telegram.wait_for(9, "You are next")
        await telegram.wait_for(4, "2 ahead of you")
        # Freeing one worker at a time leaves no doubt about the order of the starts.
        for leaving, starting in [(1, 9), (9, 3), (2, 4)]:
            telegram.say(leaving, "/cancel")
            await telegram.wait_for(starting, "Summarising")
        assert model.asked[2:] == ["paid", "flood 1", "modest"]
        model.allow("summarise", "polish")


async def test_cancel_ends_only_that_chats_jobs_whether_queued_or_running(
    telegram, model, bot, sqlite_url
):
    async with bot(from_url(sqlite_url)):
        await occupy_the_workers(telegram)
        for chat, answer in [(3, "You are next"), (4, "1 ahead of you")]:
            telegram.say(chat, f"from {chat}")
            await telegram.wait_for(chat, answer)

        telegram.say(3, "/cancel")
        await telegram.wait_for(4, "You are next")
        telegram.say(1, "/cancel")
        await telegram.wait_for(4, "Summarising")
        model.allow("summarise", "polish")
        for chat, text in [(1, "Cancelled"), (2, "polish("), (3, "Cancelled"), (4, "polish(")]:
            await telegram.wait_for(chat, text)
        telegram.say(4, "/cancel")
        await telegram.wait_for(4, "nothing to cancel")
    assert telegram.texts(1) == telegram.texts(3) == ["Cancelled"]
    assert "from 3" not in model.asked


async def test_a_restarted_bot_goes_on_with_the_same_message_and_keeps_a_reminder(
    telegram, model, bot, spool_url
):
    async with bot(from_url(spool_url)) as first:
        (worker := first.handlers["summaries"]).stop()
        await worker.wait_stopped()
        await send(telegram, 2, "/remind 60 tea")
        telegram.say(1, "text")
        await telegram.wait_for(1, "You are next")
    model.allow("summarise", "polish")
    async with bot(bus := from_url(spool_url)):
        await telegram.wait_for(1, "polish(")
        assert await bus.count_delayed("notices") == 1
    assert telegram.texts(1) == ["Done", "polish(summarise(text))"]


async def test_a_reminder_comes_when_it_is_due(telegram, bot, memory):
    async with bot(memory):
        await send(telegram, 1, "/remind 60 tea", "/remind 10 kettle")
        await memory.advance(30 * 60)
        assert await telegram.wait_for(1, "Reminder") == "Reminder: kettle"
        assert await memory.count_delayed("notices") == 1
        await memory.advance(30 * 60)
        await telegram.wait_for(1, "Reminder: tea")


async def test_a_reminder_that_makes_no_sense_gets_help(telegram, bot, memory):
    texts = ["/remind", "/remind soon tea", "/remind 10", f"/remind {10**20} tea"]
    async with bot(memory):
        for text in texts:
            telegram.say(1, text)
        await until(lambda: len(telegram.texts(1)) == len(texts))
    assert telegram.texts(1) == [HELP] * len(texts)


async def test_the_digest_counts_each_users_summaries(telegram, model, bot, memory):
    model.allow("summarise", "polish")
    async with bot(memory):
        await send(telegram, 1, "one", "two")
        await send(telegram, 2, "three")
        jobs = JobQueue("summaries", memory)
        for job in await jobs.list():
            await jobs.result(job.id)
        await memory.advance(DAY)
        await telegram.wait_for(1, "Summaries since yesterday: 2")
        await telegram.wait_for(2, "Summaries since yesterday: 1")


def test_without_a_token_the_bot_talks_to_the_fake():
    env = {name: value for name, value in os.environ.items() if not name.startswith("TELEGRAM_")}
    command = [sys.executable, telegram_jobs.__file__]
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "chat 2 < In short: Water turns the wheel." in output
    assert "chat 1 < Reminder: send the other reports" in output
    assert "chat 2 < Summaries since yesterday: 1" in output


async def test_while_the_intake_is_paused_a_text_gets_one_reply_that_says_so(telegram, bot, memory):
    await (jobs := JobQueue("summaries", memory)).pause_intake("repairs")
    async with bot(memory):
        await send(telegram, 1, "text")
        assert await jobs.list() == []
    assert telegram.texts(1) == ["I take no new texts for now: repairs", HELP]
