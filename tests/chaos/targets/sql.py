"""A SQLite file, and one Postgres behind a proxy. The last stage uses the inbox and the outbox."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import Applied, Stored, number_in
from tests.chaos.target import Faults, Scene, Target
from tests.support import PostgresServer, Proxy
from tests.support.databases import connect

_REPLICAS = 3
_COMMIT = b"COMMIT\0"


@contextmanager
def sqlite() -> Iterator[Target]:
    def freeze(scene: Scene) -> None:
        """With no stand-in, which could not start if the victim has the file's lock."""
        scene.victim.freeze()
        time.sleep(LEASE * scene.chance.uniform(1.05, 1.5))
        scene.victim.thaw()

    def lock(least: float, most: float, scene: Scene) -> None:
        with closing(connect(url)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(LEASE * scene.chance.uniform(least, most))

    def kill_all(scene: Scene) -> None:
        stage = scene.victim.stage
        for worker in (workers := scene.crew.of(stage)):
            scene.crew.kill(worker)
        for _ in workers:
            scene.crew.start(stage)

    kinds = {
        **faults.OF_A_WORKER,
        "SIGSTOP": freeze,
        "kill -9 of a stage": kill_all,
        "short lock": partial(lock, 0.1, 0.25),
        "long lock": partial(lock, 1.1, 1.5),
    }
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        url = f"sqlite:///{folder}/chaos.db"
        yield _target(url, url, "headrace_", {"lease": LEASE}, kinds)


@contextmanager
def postgres() -> Iterator[Target]:
    def drop_commit_replies(_: Scene) -> None:
        """So many that fetches, acks and the workers' own transactions are all among them."""
        for _ in range(20):
            with faults.dropping_reply(proxy, _COMMIT):
                pass

    with PostgresServer() as server, Proxy(server.port) as proxy:
        kinds = {
            **faults.OF_A_WORKER,
            **faults.of_a_server(server),
            **faults.of_a_network(proxy, {"notify": b"NOTIFY"}),
            "lost commit reply": drop_commit_replies,
            "late requests": partial(faults.delay_requests, proxy, [_COMMIT] * 8),
        }
        url = server.url.replace(f":{server.port}", f":{proxy.port}")
        yield _target(url, server.url, "headrace.", {"lease": LEASE, "timeout": LEASE}, kinds)


def _target(url: str, direct: str, prefix: str, options: dict[str, float], kinds: Faults) -> Target:
    def query(statement: str) -> Iterator[tuple]:
        with closing(connect(direct)) as connection:
            yield from connection.execute(statement)

    def read(topic: str) -> Iterator[Stored]:
        name = f"'{topic}'" if url.startswith("postgres") else f"CAST('{topic}' AS BLOB)"
        columns = f"SELECT published_at, key, payload FROM {prefix}"
        topic_id = f"(SELECT id FROM {prefix}topics WHERE name = {name})"
        for at, key, body in chain(
            query(f"{columns}messages WHERE topic = {topic_id} ORDER BY position"),
            query(f"{columns}outbox WHERE topic = {name} AND due = 0 ORDER BY id"),
        ):
            yield Stored(at, topic, key.decode(), number_in(body))

    def effects() -> list[Applied]:
        return [Applied(number) for (number,) in query("SELECT number FROM effects")]

    with closing(connect(direct)) as connection:  # with no constraint that could hide a repeat
        connection.execute("CREATE TABLE effects (number integer)")
    return Target(url, options, _REPLICAS, kinds, read, effects)
