"""A job queue on Redis and on Postgres. Each worker has a proxy of its own, to be cut off alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import JOBS
from tests.chaos.target import Scene, Target
from tests.support import PostgresServer, Proxy, RedisServer


@contextmanager
def _jobs(new_server: Callable[[], RedisServer | PostgresServer]) -> Iterator[Target]:
    def url_for(worker: str) -> str:
        proxy = proxies[worker] = stack.enter_context(Proxy(server.port))
        return server.url.replace(f":{server.port}", f":{proxy.port}")

    def cut_off(scene: Scene) -> None:
        """Its jobs would run on for longer than the lease, while the others take them over."""
        with faults.holding_calls(scene):
            proxies[scene.victim.name].stall()
            time.sleep(LEASE * scene.chance.uniform(1.5, 2))
            proxies[scene.victim.name].resume()

    def kill(scene: Scene) -> None:
        with faults.holding_calls(scene):
            faults.kill(scene)

    def cut(scene: Scene) -> None:
        faults.cut(proxies[scene.victim.name], scene)

    proxies: dict[str, Proxy] = {}
    with new_server() as server, ExitStack() as stack:
        kinds = {"kill -9": kill, "SIGTERM": faults.terminate, "cut off": cut_off, "cut": cut}
        kinds |= faults.of_a_server(server)
        options = {"lease": LEASE, "timeout": LEASE}
        yield Target(server.url, options, 3, kinds, read=None, stages=[JOBS], url_for=url_for)


redis_jobs = partial(_jobs, partial(RedisServer, "--appendonly", "yes", "--appendfsync", "always"))
postgres_jobs = partial(_jobs, PostgresServer)
