"""Handlers on Redis Streams, beside the last release: pydantic payloads, 1,000 keys"""

from collections.abc import Iterator
from functools import partial

from benchmarks import orders
from benchmarks.environments import BASELINE, baseline
from benchmarks.redis_backlog import Entrant, race, redis_backlog
from benchmarks.redis_contenders import (
    OUTPUT,
    headrace,
    headrace_in_batches,
    headrace_in_production,
)
from benchmarks.rounds import Comparison, against_peers, wanted
from tests.support import free_port

PACKAGES = ["pydantic", "redis", "hiredis", "redis-server"]


def run(rounds: int) -> Iterator[Comparison]:
    awaits = partial(headrace, work=orders.awaits_once, concurrency=100)
    returns = partial(awaits, work=orders.returns_a_result, publish_to=OUTPUT)
    production = partial(headrace_in_production, ports=(free_port(), free_port()))
    sleeps = partial(headrace, work=orders.sleeps, concurrency=1000)
    plain_def = partial(headrace, work=orders.plain_def, concurrency=16)
    for title, contender, count in [
        ("Awaits once, `concurrency=100`", awaits, 50_000),
        ("Also returns a result", returns, 36_000),
        ("Also has the production setup", production, 18_000),
        ("Sleeps 10 ms, `concurrency=1000`", sleeps, 24_000),
        ("Plain `def`, `concurrency=16`", plain_def, 24_000),
        ("`in_batches`", headrace_in_batches, 40_000),
        ("Never awaits", partial(headrace, work=orders.never_awaits), 80_000),
    ]:
        if wanted(title):
            relay = contender in (returns, production)
            backlog = partial(redis_backlog, payload=orders.ORDER_JSON, keys=1000, relay=relay)
            entrants = {
                "headrace": Entrant(contender, count),
                BASELINE: Entrant(contender, count, baseline),
            }
            yield from against_peers(title, "msg/s", race(rounds, entrants, backlog))
