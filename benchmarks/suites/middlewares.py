"""Redis Streams with CorrelationId, PoisonQueue, Retry and Prometheus on, against bare peers"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import GROUP, INPUT, faststream, headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import throughput

PACKAGES = ["headrace", "faststream", "prometheus-client", "redis", "hiredis"]

_MESSAGES = 50_000
_TARGETS = {"bare FastStream": 10}


async def equipped(url: str) -> None:
    from headrace import Router
    from headrace.middlewares import CorrelationId, PoisonQueue, Retry
    from headrace.plugins import Prometheus
    from headrace.pubsub import from_url

    router = Router("bench", from_url(url))
    router.add_plugin(Prometheus())
    router.add_middleware(CorrelationId(), PoisonQueue("poison", max_attempts=5), Retry())

    @router.handler("work", topic=INPUT, group=GROUP)
    async def work(payload: bytes) -> None:
        pass

    await router.run()


def run(rounds: int) -> Iterator[Comparison]:
    contenders = {"equipped": equipped, "bare FastStream": faststream, "bare headrace": headrace}
    with redis_backlog(_MESSAGES) as backlog:
        trials = {
            name: partial(throughput, partial(contender, backlog.url), backlog)
            for name, contender in contenders.items()
        }
        rates = paired(rounds, trials)
    ours, title = rates.pop("equipped"), f"{backlog.server}, consume and ack, all four on"
    for peer, theirs in rates.items():
        yield Comparison(title, "msg/s", ours, peer, theirs, at_least=_TARGETS.get(peer))
