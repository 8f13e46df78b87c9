"""One Redis behind a proxy, and a Redis Cluster whose primaries have replicas."""

import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from headrace.pubsub.redis._scripts import lua
from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import STAGES, TOPICS, Dropped, Stored, number_in, payload
from tests.chaos.target import Scene, Target
from tests.support import Proxy, RedisServer
from tests.support.redis_cluster import client_of, fail_over, pause, redis_cluster, shard_of
from tests.support.redis_sentinel import replicated, wait_for_replicas

_OPTIONS = {"lease": LEASE, "timeout": LEASE}
_REPLICAS = 3


@contextmanager
def single() -> Iterator[Target]:
    def drop_release_reply(scene: Scene) -> None:
        with faults.dropping_reply(proxy, _sha_of("release")):
            faults.terminate(scene)

    requests = {
        "fetch": b"$10\r\nXREADGROUP\r\n",
        "claim": _sha_of("fetch"),
        "commit": _sha_of("ack_lanes"),
        "hand-back": _sha_of("hand_back"),
        "renewal": _sha_of("renew"),
    }
    late = [
        *requests.values(),
        _sha_of("release"),
        *[requests["fetch"], requests["claim"]] * 3,
    ]
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with RedisServer(*durable) as server, Proxy(server.port) as proxy:
        kinds = {
            **faults.OF_A_WORKER,
            **faults.of_a_server(server),
            **faults.of_a_network(proxy, requests),
            "lost release reply": drop_release_reply,
            "late requests": partial(faults.delay_requests, proxy, late),
        }
        url = f"redis://127.0.0.1:{proxy.port}"
        yield Target(url, _OPTIONS, _REPLICAS, kinds, partial(_read, server))


@contextmanager
def cluster() -> Iterator[Target]:
    def read(topic: str) -> Iterator[Stored]:
        return _read(shard_of(nodes, topic)[0], topic)

    with redis_cluster(replicated=True) as nodes:
        kinds = {
            **faults.OF_A_WORKER,
            "failover": partial(_fail_over, nodes),
            "lossy failover": partial(_fail_over_with_loss, nodes),
        }
        yield Target(nodes[0].url, _OPTIONS, _REPLICAS, kinds, read)


@contextmanager
def failover() -> Iterator[Target]:
    """A primary and its replica behind one address, as a hosted Redis has."""

    def promote(scene: Scene, *, lagging: bool) -> None:
        old, new = nodes
        if lagging:
            client_of(new).replicaof("NO", "ONE")
            time.sleep(scene.chance.uniform(0.1, 0.4))
        pause(old, until_copied_to=None if lagging else new)
        with _recording_drops(scene, old, new, TOPICS):
            old.kill()
            client_of(new).replicaof("NO", "ONE")
        proxy.lead_to(new.port)
        nodes.reverse()
        old.start()
        client_of(old).replicaof("127.0.0.1", new.port)
        wait_for_replicas(new)

    with replicated() as nodes, Proxy(nodes[0].port) as proxy:
        kinds = {
            **faults.OF_A_WORKER,
            "failover": partial(promote, lagging=False),
            "lossy failover": partial(promote, lagging=True),
        }
        url = f"redis://127.0.0.1:{proxy.port}"
        yield Target(url, _OPTIONS, _REPLICAS, kinds, lambda topic: _read(nodes[0], topic))


@contextmanager
def _recording_drops(
    scene: Scene, old: RedisServer, new: RedisServer, topics: Sequence[str], since: int = 0
) -> Iterator[None]:
    """Record what the paused primary has, and its replica lacks once the block has promoted it."""
    held = {entry for topic in topics for entry in _read(old, topic, since)}
    waiting = _delayed(old)
    yield
    waiting -= _delayed(new)  # Read first, since the workers move these to the topic.
    kept = {entry for topic in topics for entry in _read(new, topic, since)}
    waiting -= {entry.number for entry in kept if entry.topic == TOPICS[0]}
    scene.journal.write(*(Dropped(e.at, e.topic, e.number) for e in held - kept))
    scene.journal.write(*(Dropped(0, TOPICS[0], number) for number in waiting))


def _delayed(server: RedisServer) -> set[int]:
    """The messages that wait for their time, found by their payloads in any hash."""
    with client_of(server) as client:
        values = [v for key in client.scan_iter(_type="hash") for v in client.hvals(key)]
    mark = re.escape(payload(TOPICS[0], "")) + rb"(\d+)"
    return {int(number) for value in values for number in re.findall(mark, value)}


def _fail_over(nodes: list[RedisServer], scene: Scene) -> None:
    """The replica has every write that was confirmed."""
    primary, replica = shard_of(nodes, scene.chance.choice(STAGES[scene.victim.stage]))
    pause(primary, until_copied_to=replica)
    fail_over(nodes, primary, replica)


def _fail_over_with_loss(nodes: list[RedisServer], scene: Scene) -> None:
    """The replica misses the last writes. The messages among them go on record."""
    primary, replica = shard_of(nodes, scene.chance.choice(STAGES[scene.victim.stage]))
    topics = [topic for topic in TOPICS if shard_of(nodes, topic)[0] is primary]
    since = int(time.time() * 1000)
    pause(primary, until_copied_to=replica)
    replica.freeze()
    with client_of(primary) as client:
        client.client_kill_filter(_type="replica")
        client.client_unpause()
    time.sleep(scene.chance.uniform(0.1, 0.4))
    pause(primary)
    with _recording_drops(scene, primary, replica, topics, since):
        primary.kill()
        replica.thaw()
        fail_over(nodes, primary, replica)


def _read(server: RedisServer, topic: str, since: int = 0) -> Iterator[Stored]:
    with client_of(server) as client:
        start = b"%d" % since
        while entries := client.xrange(topic, start, count=10_000):
            for entry_id, fields in entries:
                at = int(entry_id.partition(b"-")[0]) / 1000
                yield Stored(at, topic, fields[b"key"].decode(), number_in(fields[b"payload"]))
            start = b"(" + entries[-1][0]


def _sha_of(script: str) -> bytes:
    return hashlib.sha1(lua(script).encode(), usedforsecurity=False).hexdigest().encode()
