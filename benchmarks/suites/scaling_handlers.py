"""Scaling on Redis: ten times the handlers, each with 5,000 messages on a topic of its own"""

from collections.abc import Iterator
from functools import partial

from benchmarks.contender import starting_line
from benchmarks.growth import growth
from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import GROUP, ignore
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import cost

PACKAGES = ["redis", "hiredis", "redis-server"]

_FEW, _MANY = 10, 100
_MESSAGES_EACH = 5_000


async def handlers(url: str, topics: list[str]) -> None:
    from headrace import Router
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    for topic in topics:
        router.add_handler(topic, ignore, topic=topic, group=GROUP)
    starting_line()
    await router.run()


def run(rounds: int) -> Iterator[Comparison]:
    topics = [f"input-{number}" for number in range(_MANY)]
    with (
        redis_backlog(_MESSAGES_EACH, topics=topics[:_FEW]) as few,
        redis_backlog(_MESSAGES_EACH, topics=topics) as many,
    ):
        trials = {
            f"{count} handlers": partial(
                cost, partial(handlers, backlog.url, topics[:count]), backlog
            )
            for count, backlog in [(_FEW, few), (_MANY, many)]
        }
        costs = paired(rounds, trials)
    # Each handler has a window of its own, so here memory does grow: by a fixed amount for each.
    yield from growth(costs)
    each = [(b.peak - a.peak) / (_MANY - _FEW) for a, b in zip(*costs.values(), strict=True)]
    yield Comparison("each further busy handler, peak memory", "MiB", each)
