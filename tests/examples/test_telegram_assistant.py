import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import anyio
import pytest

from examples.assistant.bot import HELP, LONGEST_ANSWER, Settings, assistant
from examples.assistant.provider import Provider
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

ENDLESS = "word " * 800


class Billing(Provider):
    """Notes each bill. `failures` has the errors that a service's next calls raise."""

    def __init__(self):
        super().__init__(word_time=0, batch_time=0.5)
        self.bills, self.failures = [], defaultdict(list)

    async def bill(self, service, subject):
        if self.failures[service]:
            raise self.failures[service].pop()
        self.bills.append((service, subject))


@pytest.fixture
def telegram():
    with FakeTelegram(flood_control=True) as telegram:
        yield telegram


@pytest.fixture
def provider():
    return Billing()


@pytest.fixture
def bus():
    return from_url("memory://")


@pytest.fixture
def bot(telegram, provider, bus, logs):
    def make(**options):
        options = {"quiet_seconds": 0.01, "poll_seconds": 0.1} | options
        return assistant(Settings(telegram.token, telegram.url, **options), bus, provider)

    return make


async def test_a_burst_of_messages_gets_one_answer(telegram, provider, bus, bot):
    async with bot(quiet_seconds=600):
        for text in ("one", "two", "three", "/help"):
            telegram.say(1, text)
        await telegram.wait_for(1, HELP)
        await bus.advance(600)
        await telegram.wait_for(1, "three")
    assert telegram.texts(1) == [HELP, "You said: one two three "]
    assert provider.bills == [("complete", "one\ntwo\nthree")]


@pytest.mark.parametrize("how", ["/stop", "the button"])
async def test_a_stop_does_not_wait_for_the_generation(telegram, provider, bus, bot, how):
    provider.word_time = 0.2
    async with bot():
        telegram.say(1, ENDLESS)
        await until(lambda: "word" in (telegram.draft(1) or ""))
        telegram.say(1, how) if how == "/stop" else telegram.press_stop(1)
        so_far = await telegram.wait_for(1, "You said: word")
        if how == "/stop":
            await telegram.wait_for(1, "Stopped.")
        assert [job.state for job in await JobQueue("answers", bus).list()] == ["cancelled"]
    assert (len(so_far) < len(ENDLESS), len(provider.bills)) == (True, 1)


async def test_a_user_over_the_limit_waits_and_can_stop_while_another_is_answered(
    telegram, provider, bot
):
    async with bot(answers_a_minute=1):
        telegram.say(1, "first")
        await telegram.wait_for(1, "first")
        telegram.say(1, "second")
        telegram.say(2, "other")
        await telegram.wait_for(2, "other")
        telegram.say(1, "/stop")
        await telegram.wait_for(1, "Stopped.")
    assert [prompt for _, prompt in provider.bills] == ["first", "other"]


async def test_the_budget_counts_what_answers_really_cost(telegram, provider, bot):
    async with bot(tokens_a_minute=LONGEST_ANSWER + 300):
        for chat, text in enumerate(["cheap", "cheap too", "dear " * 200], 1):
            telegram.say(chat, text)
            await telegram.wait_for(chat, "You said")
        telegram.say(4, "over the budget")
        await until(lambda: telegram.draft(4) is not None)
        await anyio.sleep(0.3)
        telegram.say(4, "/stop")
        await telegram.wait_for(4, "Stopped.")
    assert len(provider.bills) == 3


async def test_a_providers_error_repeats_no_paid_stage_and_no_message(telegram, provider, bot):
    provider.failures["complete"] = [ConnectionError()]
    async with bot():
        telegram.upload(1, b"a speech", kind="voice")
        await telegram.wait_for(1, "speech")
    assert telegram.texts(1) == ["You said: Summarize: a speech "]
    assert provider.bills == [("transcribe", "a speech"), ("complete", "Summarize: a speech")]


async def test_an_answer_that_telegram_failed_to_take_is_sent_again_for_free(
    telegram, provider, bot
):
    telegram.fail("sendMessage", 401, "Unauthorized")
    async with bot():
        telegram.say(1, "hello")
        await telegram.wait_for(1, "hello")
    assert (telegram.texts(1), len(provider.bills)) == (["You said: hello "], 1)


async def test_a_batch_is_started_once_and_polled(telegram, provider, bot):
    async with bot():
        telegram.say(1, "/batch mills")
        assert await telegram.wait_for(1) == "Your batch: mills"
    assert provider.bills == [("batch", "mills")]


async def test_a_job_that_fails_for_good_gets_an_apology(telegram, bot):
    telegram.fail("getFile", 400, "Bad Request: file is too big", times=9)
    async with bot():
        telegram.upload(1, b"a long speech", kind="voice")
        assert await telegram.wait_for(1, timeout=10) == "Sorry, that failed."


async def test_while_the_intake_is_paused_a_text_gets_one_reply_that_says_so(telegram, bus, bot):
    await (jobs := JobQueue("answers", bus)).pause_intake("repairs")
    async with bot():
        telegram.say(1, "text")
        telegram.say(1, "/help")
        await telegram.wait_for(1, HELP)
        assert await jobs.list() == []
    assert telegram.texts(1) == ["I take nothing new for now: repairs", HELP]


def test_without_a_token_it_talks_to_the_fake():
    env = {name: value for name, value in os.environ.items() if name != "TELEGRAM_TOKEN"}
    command, root = [sys.executable, "-m", "examples.assistant"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=True)
    assert "< Your batch: every mill in Kent" in done.stdout
    assert "What turns a mill?" in done.stdout
