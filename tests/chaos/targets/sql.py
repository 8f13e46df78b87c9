"""A SQLite file, and Postgres behind a proxy. The last stage uses the inbox and the outbox."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import TOPICS, Applied, Dropped, Stored, number_in
from tests.chaos.target import Faults, Scene, Target
from tests.support import PostgresServer, Proxy, free_port
from tests.support.databases import connect
from tests.support.postgres_server import PostgresStandby
from tests.support.waiting import wait_until

_REPLICAS = 3
_POSTGRES_OPTIONS = {"lease": LEASE, "timeout": LEASE}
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
        yield _target(url, url, {"lease": LEASE}, kinds)


@contextmanager
def postgres() -> Iterator[Target]:
    def drop_commit_replies(_: Scene) -> None:
        """So many that fetches, acks and the workers' own transactions are all among them."""
        for _ in range(20):
            with faults.dropping_reply(proxy, _COMMIT):
                pass

    def drop_commits(_: Scene) -> None:
        for _ in range(8):
            proxy.catch_request(_COMMIT).result(60)

    with PostgresServer() as server, Proxy(server.port) as proxy:
        kinds = {
            **faults.OF_A_WORKER,
            **faults.of_a_server(server),
            **faults.of_a_network(proxy, {"notify": b"NOTIFY"}),
            "lost commit reply": drop_commit_replies,
            "lost commit": drop_commits,
        }
        url = server.url.replace(f":{server.port}", f":{proxy.port}")
        yield _target(url, server.url, _POSTGRES_OPTIONS, kinds)


@contextmanager
def postgres_failover() -> Iterator[Target]:
    """A primary and its standby behind one address. Each new primary gets a new standby."""

    def fail_over(scene: Scene) -> None:
        """The standby lags. The messages that only the primary held go on record."""
        old, new = servers[-2:]
        new.catch_up()
        new.fall_behind()
        time.sleep(scene.chance.uniform(0.1, 0.6))
        proxy.lead_to(free_port())
        proxy.cut()
        _wait_for_transactions(old)
        stored, delayed = _contents(old.url)
        old.kill()
        new.promote()
        kept, still_delayed = _contents(new.url)
        dropped = (stored - kept) | (delayed - still_delayed - kept)
        scene.journal.write(*(Dropped(0, topic, number) for topic, number in dropped))
        lead_to(new)

    def switch_over(_: Scene) -> None:
        """The old primary stays up, read-only, and keeps its connections."""
        old, new = servers[-2:]
        old.make_read_only()
        _wait_for_transactions(old)
        new.catch_up()
        new.promote()
        lead_to(new)

    def lead_to(primary: PostgresServer) -> None:
        proxy.lead_to(primary.port)
        servers.append(stack.enter_context(PostgresStandby(primary)))
        while len(servers) > 3:
            servers.pop(0).__exit__()

    with ExitStack() as stack:
        servers = [first := stack.enter_context(PostgresServer())]
        proxy = stack.enter_context(Proxy(first.port))
        lead_to(first)
        kinds = {**faults.OF_A_WORKER, "lossy failover": fail_over, "switchover": switch_over}
        url = first.url.replace(f":{first.port}", f":{proxy.port}")
        yield _target(url, url, _POSTGRES_OPTIONS, kinds)


def _wait_for_transactions(server: PostgresServer) -> None:
    """Until those that are open now have ended."""
    [(now,)] = server.run("SELECT (now() + interval '0.2 s')::text")
    time.sleep(0.2)
    older = f"backend_type = 'client backend' AND xact_start < '{now}'"
    wait_until(lambda: not server.run(f"SELECT FROM pg_stat_activity WHERE {older}"))


def _contents(url: str) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
    """The topic and number of each message that is stored, and of each that is delayed."""
    waiting = "SELECT payload FROM headrace.delayed UNION SELECT payload FROM headrace.outbox"
    return (
        {(topic, entry.number) for topic in TOPICS for entry in _read(url, topic)},
        {(TOPICS[0], number_in(body)) for (body,) in _query(url, f"{waiting} WHERE due > 0")},
    )


def _query(url: str, statement: str) -> Iterator[tuple]:
    with closing(connect(url)) as connection:
        yield from connection.execute(statement)


def _read(url: str, topic: str) -> Iterator[Stored]:
    prefix, name = "headrace.", f"'{topic}'"
    if url.startswith("sqlite"):
        prefix, name = "headrace_", f"CAST({name} AS BLOB)"
    columns = f"SELECT published_at, key, payload FROM {prefix}"
    topic_id = f"(SELECT id FROM {prefix}topics WHERE name = {name})"
    for at, key, body in chain(
        _query(url, f"{columns}messages WHERE topic = {topic_id} ORDER BY position"),
        _query(url, f"{columns}outbox WHERE topic = {name} AND due = 0 ORDER BY id"),
    ):
        yield Stored(at, topic, key.decode(), number_in(body))


def _target(url: str, direct: str, options: dict[str, float], kinds: Faults) -> Target:
    def effects() -> list[Applied]:
        return [Applied(number) for (number,) in _query(direct, "SELECT number FROM effects")]

    with closing(connect(direct)) as connection:  # with no constraint that could hide a repeat
        connection.execute("CREATE TABLE effects (number integer)")
    return Target(url, options, _REPLICAS, kinds, partial(_read, direct), effects)
