"""The faults. Each one returns when its cause is gone, and leaves the recovery to headrace."""

import random
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from tests.chaos.load import LEASE
from tests.chaos.record import STAGES, payload
from tests.chaos.target import Faults, Scene
from tests.support import Proxy
from tests.support.server import Server

_MANY_KEYS = 100
_LONGEST_WAIT_FOR_A_CALL = 2.0
_RESTARTS = ("broker crash", "broker restart")


@contextmanager
def holding_calls(scene: Scene) -> Iterator[None]:
    """The victim has a call that runs for as long as the block."""
    (hold := scene.victim.orders.hold).mkdir()
    give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_A_CALL
    while not any(hold.iterdir()) and time.monotonic() < give_up_at:
        time.sleep(0.01)
    try:
        yield
    finally:
        shutil.rmtree(hold.rename(hold.with_suffix(".over")), ignore_errors=True)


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


def fail_many_keys(scene: Scene) -> None:
    """More than 100 keys of a stage fail, and meanwhile each of its workers is replaced."""
    (outage := scene.victim.orders.outage).mkdir()
    try:
        give_up_at = time.monotonic() + 30
        while (failing := len(list(outage.iterdir()))) <= _MANY_KEYS:
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"only {failing} keys failed: the run needs more messages")
            time.sleep(0.05)
        time.sleep(LEASE)  # in which the keys are handed back
        for worker in scene.crew.of(scene.victim.stage):
            scene.crew.terminate(worker)
            scene.crew.start(worker.stage)
    finally:
        shutil.rmtree(outage.rename(outage.with_suffix(".over")), ignore_errors=True)


OF_A_WORKER = {"kill -9": kill, "SIGTERM": terminate, "SIGSTOP": freeze}


def of_a_server(server: Server) -> Faults:
    def crash(_: Scene) -> None:
        server.kill()
        server.start()

    def restart(_: Scene) -> None:
        server.stop()
        server.start()

    return dict(zip(_RESTARTS, (crash, restart), strict=True))


def cut(proxy: Proxy, scene: Scene) -> None:
    for _ in range(3):
        proxy.cut()
        time.sleep(scene.chance.uniform(0.02, 0.1))


def of_a_network(proxy: Proxy, requests: Mapping[str, bytes]) -> Faults:
    """`requests` has, by name, the bytes that mark each request whose reply is to be lost."""

    def stall(least: float, most: float, scene: Scene) -> None:
        proxy.stall()
        time.sleep(LEASE * scene.chance.uniform(least, most))
        proxy.resume()

    def drop_reply(request: bytes, _: Scene) -> None:
        with dropping_reply(proxy, request):
            pass

    def drop_publish_reply(scene: Scene) -> None:
        drop_reply(payload(scene.chance.choice(STAGES[scene.victim.stage]), ""), scene)

    return {
        "cut": partial(cut, proxy),
        "short stall": partial(stall, 0.1, 0.25),
        "long stall": partial(stall, 1.1, 1.5),
        **{f"lost {name} reply": partial(drop_reply, mark) for name, mark in requests.items()},
        "lost publish reply": drop_publish_reply,
    }


def delay_requests(proxy: Proxy, requests: Sequence[bytes], scene: Scene) -> None:
    """Each reaches the broker after its sender has seen the connection fail, and has gone on."""

    def delay(request: bytes, seconds: float) -> None:
        caught = proxy.catch_request(request).result(60)
        time.sleep(seconds)
        proxy.deliver(caught)

    delays = [scene.chance.uniform(0.1, 1.2) for _ in requests]
    with ThreadPoolExecutor(len(requests)) as threads:
        list(threads.map(delay, requests, delays))


@contextmanager
def dropping_reply(proxy: Proxy, request: bytes) -> Iterator[None]:
    """Drop the reply to the next such request, and at the end of the block wait for that."""
    dropped = proxy.drop_reply_to(request)
    yield
    if not dropped.wait(60):
        raise TimeoutError(f"no request with {request!r} came, so no reply was dropped")


def deal(kinds: Sequence[str], count: int, restarts: int, chance: random.Random) -> list[str]:
    """Shuffled rounds of the kinds. Broker restarts are slow, so only some rounds have them."""
    quick = [kind for kind in kinds if kind not in _RESTARTS] or kinds
    dealt: list[str] = []
    while len(dealt) < count:
        is_due = sum(kind in _RESTARTS for kind in dealt) <= restarts * len(dealt) / count
        dealt += chance.sample(some := kinds if is_due else quick, len(some))
    return dealt[:count]
