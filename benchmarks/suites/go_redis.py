"""Redis Streams beside Go's Watermill: one handler, 256 B payloads"""

from collections.abc import Iterator
from functools import partial

from benchmarks.go_contenders import watermill
from benchmarks.redis_backlog import race, redis_backlog
from benchmarks.redis_contenders import OUTPUT, headrace
from benchmarks.rounds import Comparison, against_peers, only_fastest
from tests.go.program import built

PACKAGES = ["headrace", "go", "watermill", "watermill-redisstream", "redis-server"]

# A subscriber reads and acks one entry at a time, so the way to go faster is to run many.
_MANY = {f"Go's Watermill, {count} subscribers": count for count in (16, 64)}


def run(rounds: int) -> Iterator[Comparison]:
    for title, relay, ours, theirs in [
        ("Redis, consume and ack", False, 150_000, 36_000),
        ("Redis, consume, publish and ack", True, 70_000, 24_000),
    ]:
        go = partial(watermill, built(), to=OUTPUT if relay else "")
        entrants = {
            "headrace": (partial(headrace, relay=relay), ours),
            "Go's Watermill, one subscriber": (go, theirs // 2),
            **{name: (partial(go, subscribers=count), theirs) for name, count in _MANY.items()},
        }
        rates = race(rounds, entrants, partial(redis_backlog, relay=relay))
        yield from against_peers(title, "msg/s", only_fastest(_MANY, rates), {})
