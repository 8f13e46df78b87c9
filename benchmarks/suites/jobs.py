"""Jobs on Redis 8: await once and store a result, 100 at a time"""

from collections.abc import Iterator

from benchmarks.environments import BASELINE, PEERS, Redis8, baseline
from benchmarks.job_contenders import Ardiq, Chasquimq, Headrace, HeadraceWithoutBulk, add_one
from benchmarks.job_trial import Entrant, race
from benchmarks.redis_backlog import new_redis
from benchmarks.rounds import Comparison, against_peers

PACKAGES = ["ardiq", "chasquimq", "redis", "hiredis", "redis-server 8"]

_ENTRANTS = {
    "headrace": Entrant(Headrace, 15_000),
    BASELINE: Entrant(HeadraceWithoutBulk, 8_000, baseline),
    "ArdiQ": Entrant(Ardiq, 15_000, PEERS["ardiq"]),
    "ChasquiMQ": Entrant(Chasquimq, 15_000, PEERS["chasquimq"]),
}


def run(rounds: int) -> Iterator[Comparison]:
    submitted, done = race(rounds, _ENTRANTS, lambda: new_redis(Redis8), add_one, slots=100)
    yield from against_peers("Redis, 100 at a time", "jobs/s", done)
    yield from against_peers("Redis, `submit_many`", "jobs/s", submitted)
