"""One contender drains one backlog, in a fresh process, watched from the broker's side."""

import asyncio
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol, TypeVar

from benchmarks import heap

T = TypeVar("T")

Contender = Callable[[], Coroutine[None, None, None]]
"""Consumes until it is killed. It must pickle: a module's function, or a `partial` of one."""

_SPAWN = multiprocessing.get_context("spawn")
_POLL = 0.005
_PATIENCE = 600.0
_SHORTEST = 1.0  # seconds, below which a trial is mostly warm-up and noise


class Backlog(Protocol):
    """Messages that wait in a broker. What a contender says of its own progress is never used."""

    size: int

    def rewind(self) -> None:
        """Make every message unread again."""

    def begun(self) -> bool:
        """Whether the first message has been handed out."""

    def drained(self) -> bool:
        """Whether the last one is acked. Raises if it is, and work was left undone."""


@dataclass(frozen=True)
class Cost:
    """What it took to drain a backlog: seconds, and the most resident memory in MiB."""

    seconds: float
    peak: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak:.1f} MiB"


def throughput(contender: Contender, backlog: Backlog, replicas: int = 1) -> float:
    """Messages a second from first delivery to last ack, which leaves everyone's start-up out."""
    backlog.rewind()
    with ExitStack() as stack:
        processes = [stack.enter_context(running(contender)) for _ in range(replicas)]
        seconds = _time_to_drain(backlog, processes[0])
    if seconds < _SHORTEST:
        print(f"  the next trial lasted only {seconds:.2f} s: enlarge its backlog", file=sys.stderr)
    return backlog.size / seconds


def cost(contender: Contender, backlog: Backlog) -> Cost:
    """The time from first delivery to last ack, and the contender's peak memory. Linux only."""
    backlog.rewind()
    with running(contender) as process:
        seconds = _time_to_drain(backlog, process)
        return Cost(seconds, peak_memory(process.pid))


def peak_memory(pid: int | None) -> float:
    """In MiB, without the heap that all contenders load, which would hide their growth."""
    return _high_water_mark(pid) - _size_of_heap()


@cache
def _size_of_heap() -> float:
    with ProcessPoolExecutor(1, _SPAWN) as fresh:
        return fresh.submit(_load_and_weigh_heap).result()


def _load_and_weigh_heap() -> float:
    before = _high_water_mark(os.getpid())
    heap.load()
    return _high_water_mark(os.getpid()) - before


def _high_water_mark(pid: int | None) -> float:
    """Not from getrusage, where a child's figure starts from its parent's."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def reported(measure: Callable[[], Awaitable[T]]) -> T:
    """What `measure` returns in a fresh process, for figures that a broker cannot see."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, running(partial(_report, measure, sender)) as process:
        wait([receiver, process.sentinel], _PATIENCE)
        if not receiver.poll():
            raise RuntimeError(f"the contender reported nothing; its status is {process.exitcode}")
        return receiver.recv()


def time_when(condition: Callable[[], bool], process: BaseProcess) -> float:
    deadline = time.perf_counter() + _PATIENCE
    while not condition():
        if not process.is_alive():
            raise RuntimeError(f"the contender exited early, with status {process.exitcode}")
        if time.perf_counter() > deadline:
            raise TimeoutError(f"the backlog has not {condition.__name__} in {_PATIENCE:.0f} s")
        time.sleep(_POLL)
    return time.perf_counter()


@contextmanager
def running(contender: Contender) -> Iterator[BaseProcess]:
    process = _SPAWN.Process(target=_compete, args=[contender])
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _time_to_drain(backlog: Backlog, process: BaseProcess) -> float:
    start = time_when(backlog.begun, process)
    return time_when(backlog.drained, process) - start


async def _report(measure: Callable[[], Awaitable[object]], sender: Connection) -> None:
    sender.send(await measure())


def _compete(contender: Contender) -> None:
    # Standard output is kept for the tables.
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    heap.load()
    asyncio.run(contender())


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
