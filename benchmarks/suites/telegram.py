"""Telegram: a bot with a SQLite spool, on a fake Bot API server over loopback"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rounds import Comparison, against_peers, only_fastest, paired, sized
from benchmarks.telegram_backlog import SpooledBacklog, TelegramBacklog, latency_in_a_crowd
from benchmarks.telegram_contenders import Setting, aiogram, headrace
from benchmarks.trial import throughput
from headrace.pubsub.telegram.testing import FakeTelegram

PACKAGES = ["headrace", "aiogram", "httpx"]

_UPDATES, _FEWER = 10_000, 3_000


def run(rounds: int) -> Iterator[Comparison]:
    peers = {
        "aiogram": partial(_rate, aiogram),
        "aiogram, no tasks": partial(_rate, partial(aiogram, as_tasks=False)),
    }
    rates = only_fastest(peers, paired(rounds, {"headrace": _spooled_rate} | peers))
    yield from against_peers("Telegram, a trivial handler", "updates/s", rates)
    trials = {"headrace": partial(_latency, headrace), "aiogram": partial(_latency, aiogram)}
    title = "Telegram, a reply beside a slow chat and a flood"
    yield from against_peers(title, "µs", paired(rounds, trials))


def _spooled_rate() -> float:
    with FakeTelegram() as telegram, TemporaryDirectory() as folder:
        path = Path(folder, "spool.db")
        contender = partial(headrace, Setting(telegram.token, telegram.url, f"sqlite:///{path}"))
        return throughput(contender, SpooledBacklog(telegram, sized(_UPDATES), path))


def _rate(bot: Callable) -> float:
    with FakeTelegram() as telegram:
        contender = partial(bot, Setting(telegram.token, telegram.url))
        return throughput(contender, TelegramBacklog(telegram, sized(_FEWER)))


def _latency(bot: Callable) -> float:
    with FakeTelegram() as telegram, TemporaryDirectory() as folder:
        setting = Setting(telegram.token, telegram.url, f"sqlite:///{folder}/spool.db", talk=True)
        return latency_in_a_crowd(partial(bot, setting), telegram)
