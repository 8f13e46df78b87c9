"""The worker processes of a run."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from tests.chaos.orders import Orders
from tests.chaos.record import Journal, Killed, Mishap
from tests.support.server import Server

_ROOT = Path(__file__).parents[2]


class Worker(Server):
    """Being a `Server`, it can be frozen or killed, and never outlives this process."""

    ready_line = "router running"

    def __init__(self, orders: Orders) -> None:
        super().__init__()
        self.name, self.stage = orders.name, orders.stage
        self.log = Path(orders.directory, f"{self.name}.log")
        self._journal = Path(orders.directory, f"{self.name}.jsonl")
        self.orders = orders

    @property
    def progress(self) -> int:
        """A number that grows with every call."""
        return self._journal.stat().st_size

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> int | None:
        """Send SIGTERM, and return the exit status, or None if it does not exit."""
        self._process.terminate()
        try:
            return self._process.wait(60)
        except subprocess.TimeoutExpired:
            return None

    def _prepare(self) -> list[str]:
        # Without cached bytecode, most of a run would go on compiling each new worker's imports.
        environment = ["env", f"PYTHONPATH={_ROOT}", "PYTHONDONTWRITEBYTECODE="]
        orders = msgspec.json.encode(self.orders).decode()
        return [*environment, sys.executable, "-u", "-m", "tests.chaos.worker", orders]


class Crew:
    """Starts and ends workers, and records any that ends in a way that it should not."""

    def __init__(self, orders: Callable[[str, str], Orders], journal: Journal) -> None:
        self._orders = orders
        self._journal = journal
        self._workers: list[Worker] = []
        self._numbers = itertools.count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in list(self._workers):
            self.kill(worker)

    def of(self, stage: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.stage == stage]

    def start(self, stage: str) -> Worker:
        """A new worker, once its router is running."""
        worker = Worker(self._orders(f"{stage}-{next(self._numbers):03}", stage)).__enter__()
        self._workers.append(worker)
        return worker

    def kill(self, worker: Worker) -> None:
        if (status := worker.exit_status) is not None:
            self._journal.write(Mishap(f"{worker.name} ended by itself, with status {status}"))
        self._remove(worker)
        self._journal.write(Killed(time.time(), worker.name))

    def terminate(self, worker: Worker) -> None:
        if worker.exit_status is not None:
            self.kill(worker)
            return
        if (status := worker.terminate()) != 0:
            self._journal.write(Mishap(f"{worker.name} answered SIGTERM with status {status}"))
        self._remove(worker)

    def _remove(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.__exit__()
