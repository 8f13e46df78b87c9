"""Telegram: a trivial handler, on a fake Bot API server over loopback"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from redis import Redis

from benchmarks.rounds import Comparison, paired
from benchmarks.telegram_backlog import SpooledBacklog, TelegramBacklog, latency, latency_in_a_crowd
from benchmarks.telegram_contenders import FORWARDED, Setting, aiogram, bare_loop, headrace
from benchmarks.trial import throughput
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support import RedisServer

PACKAGES = ["headrace", "aiogram", "httpx", "redis"]

_UPDATES, _FEWER, _MORE = 30_000, 9_000, 200_000


def run(rounds: int) -> Iterator[Comparison]:
    with RedisServer() as redis:
        yield from _compare_rates(rounds, redis.url)
        yield from _compare_latencies(rounds, redis.url)
    yield from _compare_crowds(rounds)


def _compare_rates(rounds: int, redis_url: str) -> Iterator[Comparison]:
    rates = paired(
        rounds,
        {
            "direct": partial(_rate, headrace, _UPDATES),
            "SQLite spool": partial(_spooled_rate, _UPDATES),
            "aiogram": partial(_rate, aiogram, _FEWER),
            "aiogram, no tasks": partial(_rate, partial(aiogram, as_tasks=False), _FEWER),
            "relayed through Redis": partial(_rate, headrace, _UPDATES, redis_url),
            "the fake alone": partial(_rate, bare_loop, _MORE),
        },
    )
    for mode, target in {"SQLite spool": 1, "direct": 2, "relayed through Redis": 2}.items():
        for peer in ("aiogram", "aiogram, no tasks"):
            title = f"Telegram, {mode}"
            yield Comparison(title, "updates/s", rates[mode], peer, rates[peer], at_least=target)
    # Were the fake the bottleneck, this ratio would be near 1.
    ours, ceiling = rates["direct"], rates["the fake alone"]
    yield Comparison(
        "Telegram, direct", "updates/s", ours, "the fake alone", ceiling, at_most=0.5, peer=False
    )


def _compare_latencies(rounds: int, redis_url: str) -> Iterator[Comparison]:
    trials = {"aiogram": partial(_latency, aiogram, slow_chat=True)}
    modes = {"direct": None, "relayed through Redis": redis_url}
    for mode, url in modes.items():
        trials[mode] = partial(_latency, headrace, url, slow_chat=True)
        trials[f"{mode}, no slow chat"] = partial(_latency, headrace, url, slow_chat=False)
    waits = paired(rounds, trials)
    for mode in modes:
        title = f"Telegram, {mode}, latency beside a slow chat"
        undisturbed = waits[f"{mode}, no slow chat"]
        yield Comparison(title, "µs", waits[mode], "no slow chat", undisturbed, peer=False)
        yield Comparison(title, "µs", waits[mode], "aiogram", waits["aiogram"])


def _compare_crowds(rounds: int) -> Iterator[Comparison]:
    """A flood that the bot cannot keep up with piles up. One that it can takes its time."""
    floods = {"a flood that piles up": FORWARDED, "a flood that is answered": "quick"}
    trials = {name: partial(_crowded, headrace, flood) for name, flood in floods.items()}
    trials["idle"] = partial(_crowded, headrace, None)
    trials["aiogram"] = partial(_crowded, aiogram, FORWARDED)
    waits = paired(rounds, trials)
    for name, flood in floods.items():
        title = f"Telegram, SQLite spool, latency beside a slow chat and {name}"
        ours = waits[name]
        yield Comparison(title, "µs", ours, "an idle bot", waits["idle"], at_most=1.5, peer=False)
        if flood == FORWARDED:
            yield Comparison(title, "µs", ours, "aiogram", waits["aiogram"])


def _spooled_rate(updates: int) -> float:
    with FakeTelegram() as telegram, TemporaryDirectory() as folder:
        path = Path(folder, "spool.db")
        setting = Setting(telegram.token, telegram.url, spool_url=f"sqlite:///{path}")
        return throughput(partial(headrace, setting), SpooledBacklog(telegram, updates, path))


def _crowded(bot: Callable, flood: str | None) -> float:
    with FakeTelegram() as telegram, TemporaryDirectory() as folder:
        spool_url = f"sqlite:///{folder}/spool.db"
        setting = Setting(telegram.token, telegram.url, talk=True, spool_url=spool_url)
        return latency_in_a_crowd(partial(bot, setting), telegram, flood)


def _rate(bot: Callable, updates: int, redis_url: str | None = None) -> float:
    with FakeTelegram() as telegram:
        contender = partial(bot, Setting(telegram.token, telegram.url, redis_url))
        redis = Redis.from_url(redis_url) if redis_url else None
        return throughput(contender, TelegramBacklog(telegram, updates, redis))


def _latency(bot: Callable, redis_url: str | None = None, *, slow_chat: bool) -> float:
    if redis_url:
        Redis.from_url(redis_url).flushall()
    with FakeTelegram() as telegram:
        contender = partial(bot, Setting(telegram.token, telegram.url, redis_url, talk=True))
        return latency(contender, telegram, slow_chat=slow_chat)
