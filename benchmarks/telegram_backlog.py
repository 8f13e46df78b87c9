"""Updates that wait in the fake Bot API server, and a user who times the bot's answers."""

import random
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from statistics import mean

from benchmarks.telegram_contenders import FORWARDED, SLOW, SPOOL
from benchmarks.trial import Contender, running, time_when
from headrace.pubsub.telegram.testing import FakeTelegram

_CHATS = 1000
_PROBES, _SECONDS = 30, 1.5
_BURST, _FLOOD_RATE = 150, 20


class TelegramBacklog:
    """`size` text messages from a thousand chats."""

    def __init__(self, telegram: FakeTelegram, size: int) -> None:
        self.size = size
        self._telegram = telegram
        self._polls = 0

    def rewind(self) -> None:
        for number in range(self.size):
            self._telegram.say(1 + number % _CHATS, "What will the weather be like tomorrow?")
        self._polls = len(self._telegram.calls("getUpdates"))

    def begun(self) -> bool:
        return len(self._telegram.calls("getUpdates")) > self._polls

    def drained(self) -> bool:
        return not self._telegram.unconfirmed


class SpooledBacklog(TelegramBacklog):
    """The same, where each must also be acked in a SQLite spool."""

    def __init__(self, telegram: FakeTelegram, size: int, path: Path) -> None:
        super().__init__(telegram, size)
        self._path = path

    def drained(self) -> bool:
        if not super().drained():
            return False
        query = """SELECT written, done FROM headrace_topics t
                   JOIN headrace_groups g ON g.topic = t.id WHERE t.name = ?"""
        with closing(sqlite3.connect(self._path)) as database:
            [(stored, acked)] = database.execute(query, [SPOOL.encode()])
        if stored != self.size:
            raise RuntimeError(f"all is confirmed with {stored} stored, not {self.size}")
        return acked == self.size


def latency_in_a_crowd(contender: Contender, telegram: FakeTelegram) -> float:
    """The mean microseconds from a user's message to the bot's answer.

    Meanwhile one chat hangs, and another forwards 150 messages at once and then twenty a second.
    """
    moments, chats = random.Random(0), range(3, 3 + _PROBES)
    plan = [(moments.uniform(0, _SECONDS), chat, "hello") for chat in chats]
    plan += [(0.0, 1, SLOW), *[(0.0, 2, FORWARDED)] * _BURST]
    plan += [
        (moments.uniform(0, _SECONDS), 2, FORWARDED) for _ in range(int(_SECONDS * _FLOOD_RATE))
    ]
    with running(contender) as process:
        telegram.say(1, "warm up")
        time_when(lambda: telegram.texts(1), process)
        said, start = {}, time.monotonic()
        for moment, chat, text in sorted(plan):
            time.sleep(max(start + moment - time.monotonic(), 0))
            said[chat] = time.monotonic()
            telegram.say(chat, text)
        time_when(lambda: all(map(telegram.texts, chats)), process)
    answered = {int(call.params["chat_id"]): call.at for call in telegram.calls("sendMessage")}
    return 1e6 * mean(answered[chat] - said[chat] for chat in chats)
