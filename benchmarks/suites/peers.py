"""Peers on Redis 8: a pydantic payload, a handler that awaits once, and no keys"""

from collections.abc import Iterator
from functools import partial

from benchmarks import redis_contenders as contenders
from benchmarks.environments import PEERS, Environment, Redis8, current
from benchmarks.go_contenders import watermill
from benchmarks.orders import ORDER_JSON, awaits_once, plain_def
from benchmarks.redis_backlog import redis_backlog
from benchmarks.rounds import Comparison, against_peers, only_fastest, paired, sized
from benchmarks.trial import reported, throughput
from tests.go.program import built

PACKAGES = [
    *("chasquimq", "repid", "faststream", "go", "watermill", "watermill-redisstream"),
    *("pydantic", "redis", "hiredis", "redis-server 8"),
]


def run(rounds: int) -> Iterator[Comparison]:
    # A Go subscriber reads and acks one entry at a time, so the way to go faster is to run many.
    go = {f"Watermill, {count} subscribers": partial(_go, count) for count in (16, 64)}
    ours = partial(contenders.headrace, work=awaits_once, concurrency=100)
    trials = {
        "headrace": partial(_rate, ours, 50_000),
        "plain def": partial(_rate, partial(ours, work=plain_def, concurrency=16), 30_000),
        **go,
        "ChasquiMQ": _chasquimq,
        "Repid": partial(_rate, partial(contenders.repid, tasks_limit=100), 6_000, PEERS["repid"]),
        "FastStream": partial(_rate, contenders.faststream, 4_000),
        "plain loop": partial(_rate, partial(contenders.plain_loop, work=awaits_once), 60_000),
    }
    rates = only_fastest(go, paired(rounds, trials))
    in_threads = {"headrace": rates.pop("plain def", []), **{n: rates[n] for n in go if n in rates}}
    yield from against_peers("Redis, awaits once", "msg/s", rates)
    yield from against_peers("Redis, plain `def`", "msg/s", in_threads)


def _rate(contender: partial, count: int, where: Environment = current) -> float:
    with redis_backlog(sized(count), ORDER_JSON, kind=Redis8) as backlog:
        return throughput(partial(contender, backlog.url), backlog, where=where)


def _go(subscribers: int) -> float:
    return _rate(partial(watermill, built(), subscribers=subscribers), 30_000)


def _chasquimq() -> float:
    """It has a format of its own, so it fills the stream itself."""
    where = PEERS["chasquimq"]
    with redis_backlog(topics=[contenders.CHASQUIMQ_STREAM], kind=Redis8) as backlog:
        reported(partial(contenders.fill_chasquimq, backlog.url, sized(20_000)), where)
        worker = partial(contenders.chasquimq, backlog.url, concurrency=100)
        return throughput(worker, backlog, where=where)
