"""Redis Streams: one handler with default settings, 256 B payloads"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import faststream, headrace, plain_loop
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import throughput

PACKAGES = ["headrace", "faststream", "redis", "hiredis"]

_CONTENDERS = {"headrace": headrace, "plain loop": plain_loop, "FastStream": faststream}


def run(rounds: int) -> Iterator[Comparison]:
    # Enough messages to keep the fastest busy for half a second, a hundred ticks of our clock.
    yield from _compare("consume and ack", 100_000, rounds, {"FastStream": 15, "plain loop": 0.4})
    yield from _compare("consume, publish and ack", 30_000, rounds, {}, relay=True)


def _compare(
    scenario: str, messages: int, rounds: int, targets: dict[str, float], *, relay: bool = False
) -> Iterator[Comparison]:
    with redis_backlog(messages, relay=relay) as backlog:
        trials = {
            name: partial(throughput, partial(contender, backlog.url, relay=relay), backlog)
            for name, contender in _CONTENDERS.items()
        }
        rates = paired(rounds, trials)
    ours = rates.pop("headrace")
    for peer, theirs in rates.items():
        title = f"{backlog.server}, {scenario}"
        yield Comparison(title, "msg/s", ours, peer, theirs, at_least=targets.get(peer))
