"""Updates that wait in the fake Bot API server, and a user who times the bot's answers."""

import random
import time
from statistics import mean

from redis import Redis

from benchmarks.telegram_contenders import GROUP, SLOW, TOPIC
from benchmarks.trial import Contender, running, time_when
from headrace.pubsub.telegram.testing import FakeTelegram

_CHATS = 1000
_PROBES = 20  # fewer than the 100 updates that Telegram shows past a slow one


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
