"""An aiogram bot as three processes that share a spool in Redis."""

import multiprocessing
from collections import defaultdict
from itertools import pairwise

import pytest

from headrace.pubsub import from_url
from tests.pubsub.telegram import form_bot
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

CHATS = range(1, 21)
SPOOL, GROUP = "headrace.telegram.v1:4242", "*:form.bot"
PATIENCE = 90


@pytest.fixture
def start_replica(telegram, own_redis, tmp_path):
    # Importing aiogram takes seconds, which a fork server spends only once.
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["aiogram", form_bot.__name__])

    async def start():
        arguments = [telegram.token, telegram.url, own_redis.url, tmp_path]
        started.append(process := context.Process(target=form_bot.run, args=arguments))
        process.start()
        await until((tmp_path / f"running-{process.pid}").exists, PATIENCE)
        return process

    yield start
    for process in started:
        process.kill()
        process.join()


async def test_a_killed_poller_and_a_rolling_restart_lose_nothing_and_break_no_dialog(
    telegram, own_redis, start_replica, tmp_path
):
    (record := tmp_path / "pressed").touch()
    numbers = []

    def calls():
        return [tuple(map(int, line.split())) for line in record.read_text().split("\n")[:-1]]

    def press(times):
        for _ in range(times):
            numbers.append(number := len(numbers))
            for chat in CHATS:
                telegram.press(chat, str(number))

    def say(*texts):
        for chat in CHATS:
            for text in texts:
                telegram.say(chat, text.format(chat))

    async def settle():
        await until(lambda: not telegram.unconfirmed, PATIENCE)
        async with from_url(own_redis.url) as bus:
            await drained(bus, SPOOL, GROUP, PATIENCE)

    def poller_is_in_a_call():
        if len(done := calls()) == len(numbers) * len(CHATS):
            press(1)  # So far the others have taken them all.
        return any(pid == poller.pid for _, _, pid in done)

    poller = await start_replica()
    say("/start", "name {}")
    await settle()
    others = [await start_replica() for _ in range(2)]

    (tmp_path / f"hang-{poller.pid}").touch()
    await until(poller_is_in_a_call, PATIENCE)
    press(5)
    poller.kill()
    # The first dialog ends on other replicas, behind what the dead one held.
    say("age {}", "city {}")
    others.append(await start_replica())

    for old in others:
        before = len(calls())
        press(4)
        say("/start", "name {}", "age {}", "city {}")
        await until(lambda before=before: len(calls()) > before + len(CHATS), PATIENCE)
        old.terminate()
        await until(lambda old=old: not old.is_alive(), PATIENCE)
        assert old.exitcode == 0
        await start_replica()
    await settle()

    forms = {chat: [f"name {chat}, age {chat}, city {chat}"] * 4 for chat in CHATS}
    assert {chat: telegram.texts(chat) for chat in CHATS} == forms
    by_chat = defaultdict(list)
    for chat, number, pid in calls():
        by_chat[chat].append((number, pid))
    for chat in CHATS:
        assert {number for number, _ in by_chat[chat]} == set(numbers)
        # Only what the killed process had begun may be repeated.
        for (first, pid), (second, next_pid) in pairwise([(-1, None), *by_chat[chat]]):
            assert second == first + 1 or (second <= first and pid == poller.pid != next_pid)
    assert len(calls()) > len(CHATS) * len(numbers)
