"""One contender drains one backlog, in a fresh process, watched from the broker's side."""

import asyncio
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

Contender = Callable[[], Coroutine[None, None, None]]
"""Consumes until it is killed. It must pickle: a module's function, or a `partial` of one."""

_POLL = 0.005
_PATIENCE = 600.0


class Backlog(Protocol):
    """Messages that wait in a broker. What a contender says of its own progress is never used."""

    size: int

    def rewind(self) -> None:
        """Make every message unread again."""

    def begun(self) -> bool:
        """Whether the first message has been handed out."""

    def drained(self) -> bool:
        """Whether the last one is acked. Raises if it is, and work was left undone."""


def throughput(contender: Contender, backlog: Backlog) -> float:
    """Messages a second from first delivery to last ack, which leaves everyone's start-up out."""
    backlog.rewind()
    with running(contender) as process:
        start = time_when(backlog.begun, process)
        return backlog.size / (time_when(backlog.drained, process) - start)


def peak_memory(contender: Contender, backlog: Backlog) -> float:
    """The most resident memory that the contender used, in MiB. Linux only."""
    backlog.rewind()
    with running(contender) as process:
        time_when(backlog.drained, process)
        # Not getrusage: a child's figure there starts from its parent's.
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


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
    process = multiprocessing.get_context("spawn").Process(target=_compete, args=[contender])
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _compete(contender: Contender) -> None:
    # Standard output is kept for the tables.
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    asyncio.run(contender())


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
