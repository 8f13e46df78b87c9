"""Redis Streams with CorrelationId, PoisonQueue, Retry and Prometheus on, against bare peers"""

from collections.abc import Iterator

from benchmarks.redis_backlog import race
from benchmarks.redis_contenders import GROUP, INPUT, faststream, headrace, ignore
from benchmarks.rounds import Comparison

PACKAGES = ["headrace", "faststream", "prometheus-client", "redis", "hiredis", "redis-server"]


async def equipped(url: str) -> None:
    from headrace import Router
    from headrace.middlewares import CorrelationId, PoisonQueue, Retry
    from headrace.plugins import Prometheus
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    router.add_plugin(Prometheus())
    router.add_middleware(CorrelationId(), PoisonQueue("poison", max_attempts=5), Retry())
    router.add_handler("work", ignore, topic=INPUT, group=GROUP)
    await router.run()


def run(rounds: int) -> Iterator[Comparison]:
    entrants = {
        "equipped": (equipped, 70_000),
        "FastStream": (faststream, 4_000),
        "bare headrace": (headrace, 150_000),
    }
    ours, faststreams, bare = race(rounds, entrants).values()
    title = "Redis, consume and ack, 3 middlewares and metrics"
    yield Comparison(title, "msg/s", ours, "FastStream", faststreams, at_least=10)
    yield Comparison(title, "msg/s", ours, "bare headrace", bare, peer=False)
