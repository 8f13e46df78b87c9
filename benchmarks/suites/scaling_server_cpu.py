"""Redis Streams: the server's CPU time for each message that is consumed"""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace, plain_loop
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import throughput

PACKAGES = ["redis", "hiredis", "redis-server"]

_MESSAGES = 150_000


def run(rounds: int) -> Iterator[Comparison]:
    keyed = partial(headrace, concurrency=32)
    trials = {
        "no keys": partial(_trial, headrace, keys=0),
        "1,000 keys": partial(_trial, keyed, keys=1000),
        "1,000 keys, three replicas": partial(_trial, keyed, keys=1000, replicas=3),
        "plain loop": partial(_trial, plain_loop, keys=0),
    }
    costs = paired(rounds, trials)
    plain = costs.pop("plain loop")
    for name, ours in costs.items():
        yield Comparison(
            f"Redis's CPU a message, {name}", "µs", ours, "plain loop", plain, peer=False
        )


def _trial(contender: Callable, *, keys: int, replicas: int = 1) -> float:
    with redis_backlog(_MESSAGES, keys=keys) as backlog:
        before = backlog.server_seconds()
        throughput(partial(contender, backlog.url), backlog, replicas)
        return 1e6 * (backlog.server_seconds() - before) / _MESSAGES
