"""Updates that wait in the fake Bot API server, and a user who times the bot's answers."""

import random
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from statistics import mean

from redis import Redis

from benchmarks.telegram_contenders import GROUP, SLOW, SPOOL, TOPIC
from benchmarks.trial import Contender, running, time_when
from headrace.pubsub.telegram.testing import FakeTelegram

_CHATS = 1000
_PROBES = 20  # fewer than the 100 updates that Telegram shows past a slow one
_PROBES_IN_A_CROWD = 100
_BURST, _FLOOD_RATE = 150, 20


class TelegramBacklog:
    """`size` text messages from a thousand chats. With `redis`, each must be acked there too."""

    def __init__(self, telegram: FakeTelegram, size: int, redis: Redis | None = None) -> None:
        self.size = size
        self._telegram = telegram
        self._redis = redis
        self._polls = 0

    def rewind(self) -> None:
        if self._redis is not None:
            self._redis.flushall()
        for number in range(self.size):
            self._telegram.say(1 + number % _CHATS, "What will the weather be like tomorrow?")
        self._polls = len(self._telegram.calls("getUpdates"))

    def begun(self) -> bool:
        return len(self._telegram.calls("getUpdates")) > self._polls

    def drained(self) -> bool:
        if self._telegram.unconfirmed or self._redis is None:
            return not self._telegram.unconfirmed
        if (relayed := self._redis.xlen(TOPIC)) != self.size:
            raise RuntimeError(f"all is confirmed with {relayed} relayed, not {self.size}")
        [group] = self._redis.xinfo_groups(TOPIC)
        return group["name"] == GROUP.encode() and not group["pending"] and group["lag"] == 0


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


def latency(contender: Contender, telegram: FakeTelegram, *, slow_chat: bool) -> float:
    """The mean microseconds from a user's message to the bot's answer, at ten messages a second."""
    pauses = random.Random(0)
    with running(contender) as process:
        telegram.say(1, "warm up")
        time_when(lambda: telegram.texts(1), process)
        if slow_chat:
            telegram.say(1, SLOW)
        said = {}
        for chat in range(2, 2 + _PROBES):
            time.sleep(pauses.uniform(0, 0.2))
            said[chat] = time.monotonic()
            telegram.say(chat, "hello")
        time_when(lambda: all(map(telegram.texts, said)), process)
    answered = {int(call.params["chat_id"]): call.at for call in telegram.calls("sendMessage")}
    return 1e6 * mean(answered[chat] - said[chat] for chat in said)


def latency_in_a_crowd(contender: Contender, telegram: FakeTelegram, flood: str | None) -> float:
    """As `latency`. With `flood`, one chat hangs, and another keeps saying that.

    It says it 150 times at once, and then twenty times a second, at random moments.
    """
    moments, chats = random.Random(0), range(3, 3 + _PROBES_IN_A_CROWD)
    seconds = len(chats) / 10
    plan = [(moments.uniform(0, seconds), chat, "hello") for chat in chats]
    if flood:
        plan += [(0.0, 1, SLOW), *[(0.0, 2, flood)] * _BURST]
        plan += [(moments.uniform(0, seconds), 2, flood) for _ in range(int(seconds * _FLOOD_RATE))]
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
