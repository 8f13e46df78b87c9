import signal
import sys
from itertools import cycle
from pathlib import Path

import anyio
import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.anyio

BOT = Path(__file__).with_name("recording_bot.py")


async def test_none_of_500_updates_is_lost_over_kills_and_stops(telegram, tmp_path, sqlite_url):
    record = tmp_path / "handled"
    record.touch()
    numbers = [telegram.say(1 + number % 23, "hello") for number in range(500)]
    command = [sys.executable, BOT, telegram.token, telegram.url, record, sqlite_url]

    def handled():
        return set(map(int, record.read_text().split()))

    endings, statuses = cycle([signal.SIGKILL, signal.SIGTERM]), []
    while len(handled()) < 500:
        goal = min(len(handled()) + 100, 500)
        async with await anyio.open_process(command, stdout=None, stderr=None) as bot:
            await until(lambda goal=goal: len(handled()) >= goal, 60)
            bot.send_signal(next(endings))
        statuses.append(bot.returncode)
    assert handled() == set(numbers)
    assert statuses[:3] == [-signal.SIGKILL, 0, -signal.SIGKILL]
