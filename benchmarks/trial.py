"""One contender drains one backlog, in a fresh process, watched from the broker's side."""

import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

from benchmarks import heap
from benchmarks.contender import BY_CPU, HELD
from benchmarks.environments import Environment, current
from benchmarks.rounds import session

T = TypeVar("T")

Contender = Callable[[], Coroutine[None, None, None]]
"""Consumes until it is killed. It must pickle: a module's function, or a `partial` of one."""

_POLL = 0.005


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


def throughput(
    contender: Contender, backlog: Backlog, replicas: int = 1, where: Environment = current
) -> float:
    """Messages a second from first delivery to last ack, which leaves everyone's start-up out."""
    backlog.rewind()
    with ExitStack() as stack:
        held = replicas > 1
        processes = [stack.enter_context(running(contender, where, held)) for _ in range(replicas)]
        if held:
            release(processes)
        seconds = _time_to_drain(backlog, processes)
    return backlog.size / seconds


def cost(contender: Contender, backlog: Backlog) -> Cost:
    """The time from first delivery to last ack, and the contender's peak memory."""
    backlog.rewind()
    with running(contender) as process:
        seconds = _time_to_drain(backlog, [process])
        return Cost(seconds, peak_memory(process.pid))


def reported(measure: Callable[[], Awaitable[T]], where: Environment = current) -> T:
    """What `measure` returns in a fresh process, for figures that a broker cannot see."""
    with running(measure, where) as process:
        return result_of(process)


@contextmanager
def running(
    contender: Callable, where: Environment = current, held: bool = False
) -> Iterator[subprocess.Popen]:
    """With `held`, the process stops at its `starting_line` until `release`."""
    python, pipe = where(), subprocess.PIPE
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, python.path)),
        "PYTHONDONTWRITEBYTECODE": "",
        HELD: "1" if held else "",
    }
    command = [python.program, "-m", "benchmarks.contender"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables) as process:
        try:
            pickle.dump(contender, process.stdin)
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def result_of(process: subprocess.Popen) -> Any:
    if not select.select([process.stdout], [], [], session.patience)[0]:
        raise TimeoutError(f"the contender reported nothing in {session.patience:.0f} s")
    if not process.stdout.peek():
        raise RuntimeError(f"the contender reported nothing; its status is {process.wait()}")
    return pickle.load(process.stdout)


def wait_at_starting_line(processes: Sequence[subprocess.Popen]) -> None:
    for process in processes:
        time_when(lambda pid=process.pid: _stat(pid)[0] == "T", process)


def release(processes: Sequence[subprocess.Popen]) -> None:
    wait_at_starting_line(processes)
    for process in processes:
        process.send_signal(signal.SIGCONT)


def time_when(condition: Callable[[], object], process: subprocess.Popen) -> float:
    deadline = time.perf_counter() + session.patience
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(f"the contender exited early, with status {process.returncode}")
        if time.perf_counter() > deadline:
            raise TimeoutError(f"waited {session.patience:.0f} s for {condition.__qualname__}")
        time.sleep(_POLL)
    return time.perf_counter()


def cpu_seconds(processes: Sequence[subprocess.Popen]) -> float:
    ticks = sum(int(field) for process in processes for field in _stat(process.pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_memory(pid: int) -> float:
    """In MiB, without the heap that all contenders load, which would hide their growth."""
    return _high_water_mark(pid) - _size_of_heap()


@cache
def _size_of_heap() -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_load_and_weigh_heap).result()


def _load_and_weigh_heap() -> float:
    before = _high_water_mark(os.getpid())
    heap.load()
    return _high_water_mark(os.getpid()) - before


def _high_water_mark(pid: int) -> float:
    """Not from getrusage, where a child's figure starts from its parent's."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat, from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _time_to_drain(backlog: Backlog, processes: Sequence[subprocess.Popen]) -> float:
    start, used = time_when(backlog.begun, processes[0]), cpu_seconds(processes)
    end = time_when(backlog.drained, processes[0])
    return cpu_seconds(processes) - used if BY_CPU in os.environ else end - start
