"""The faults. Each one returns when its cause is gone, and leaves the recovery to headrace."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tests.chaos.brokers import LEASE, Broker
from tests.chaos.crew import Crew, Worker
from tests.chaos.record import STAGES, payload


@dataclass(frozen=True)
class Scene:
    """What a fault can reach. `victim` is in the middle of its work."""

    broker: Broker
    crew: Crew
    victim: Worker
    chance: random.Random


def kill(scene: Scene) -> None:
    scene.crew.kill(scene.victim)
    scene.crew.start(scene.victim.stage)


def terminate(scene: Scene) -> None:
    scene.crew.terminate(scene.victim)
    scene.crew.start(scene.victim.stage)


def freeze(scene: Scene) -> None:
    """A stand-in takes the victim's messages over, and then the two work side by side."""
    scene.victim.freeze()
    thaw_at = time.monotonic() + LEASE * scene.chance.uniform(1.05, 1.5)
    stand_in = scene.crew.start(scene.victim.stage)
    time.sleep(max(thaw_at - time.monotonic(), 0))
    scene.victim.thaw()
    time.sleep(scene.chance.uniform(0.1, 0.6))
    scene.crew.terminate(stand_in)


def crash_broker(scene: Scene) -> None:
    scene.broker.server.kill()
    scene.broker.server.start()


def restart_broker(scene: Scene) -> None:
    scene.broker.server.stop()
    scene.broker.server.start()


def cut(scene: Scene) -> None:
    for _ in range(3):
        scene.broker.proxy.cut()
        time.sleep(scene.chance.uniform(0.02, 0.1))


def stall_briefly(scene: Scene) -> None:
    _stall(scene, LEASE * scene.chance.uniform(0.1, 0.25))


def stall_past_lease(scene: Scene) -> None:
    _stall(scene, LEASE * scene.chance.uniform(1.1, 1.5))


def drop_fetch_reply(scene: Scene) -> None:
    _drop_reply(scene, scene.broker.fetch)


def drop_commit_reply(scene: Scene) -> None:
    _drop_reply(scene, scene.broker.commit)


def drop_publish_reply(scene: Scene) -> None:
    _drop_reply(scene, payload(scene.chance.choice(STAGES[scene.victim.stage]), ""))


def _stall(scene: Scene, seconds: float) -> None:
    scene.broker.proxy.stall()
    time.sleep(seconds)
    scene.broker.proxy.resume()


def _drop_reply(scene: Scene, request: bytes) -> None:
    if not scene.broker.proxy.drop_reply_to(request).wait(60):
        raise TimeoutError(f"no request with {request!r} came, so no reply was dropped")


OF_A_WORKER = {"kill -9": kill, "SIGTERM": terminate, "SIGSTOP": freeze}
RESTARTS = {"broker crash": crash_broker, "broker restart": restart_broker}
FAULTS: dict[str, Callable[[Scene], None]] = {
    **OF_A_WORKER,
    **RESTARTS,
    "cut": cut,
    "short stall": stall_briefly,
    "long stall": stall_past_lease,
    "lost fetch reply": drop_fetch_reply,
    "lost commit reply": drop_commit_reply,
    "lost publish reply": drop_publish_reply,
}


def deal(kinds: Sequence[str], count: int, restarts: int, chance: random.Random) -> list[str]:
    """Shuffled rounds of the kinds. Broker restarts are slow, so only some rounds have them."""
    dealt: list[str] = []
    while len(dealt) < count:
        dealt += chance.sample(kinds, len(kinds))
        if sum(kind in RESTARTS for kind in dealt) >= restarts:
            kinds = [kind for kind in kinds if kind not in RESTARTS] or kinds
    return dealt[:count]
