"""A run of jobs: the worker's function, and the program that submits and watches them."""

import random
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import anyio

from headrace import Backoff, BrokerError, Router, consume
from headrace.jobs import JobQueue, UnknownJob
from headrace.pubsub import PubSub, from_url
from tests.chaos.load import key_of
from tests.chaos.orders import Orders
from tests.chaos.record import JOBS, Announced, Began, Ended, Finished, Journal, Sent

_CONCURRENCY = 16
_LONGEST_JOB = 0.02
_FAILURE_RATE = 0.005
_ATTEMPTS = 100  # more than failures and crashes can spend
_PAUSE = 0.04
_QUIET = 3.0  # seconds, after which the topic of endings is taken to hold no more


def add_worker(router: Router, bus: PubSub, orders: Orders) -> None:
    journal = Journal(Path(orders.directory), orders.name)
    chance = random.Random(f"{orders.seed} {orders.name}")
    options = {"concurrency": _CONCURRENCY, "max_attempts": _ATTEMPTS, "backoff": Backoff(0.1, 0.5)}

    @JobQueue(JOBS, bus).worker(router, **options)
    async def job(number: int) -> str:
        call, succeeded = (orders.name, JOBS, key_of(number, orders.messages), number), False
        journal.write(Began(time.time(), *call))
        try:
            await anyio.sleep(chance.uniform(0, _LONGEST_JOB))
            await orders.wait_while_held(number)
            if chance.random() < _FAILURE_RATE:
                raise RuntimeError("failed on purpose")
            succeeded = True
            return orders.name
        finally:
            journal.write(Ended(time.time(), *call, succeeded))


class Submitter:
    """Submits numbered jobs, each key's in order, for as long as they are below `allowed`."""

    def __init__(self, target, journal: Journal, messages: int, batch: int) -> None:
        self._messages, self._batch = messages, batch
        self.allowed = self.sent = 0
        self._bus = from_url(target.url, **target.options)
        self._queue = JobQueue(JOBS, self._bus)
        self._journal = journal

    async def run(self) -> None:
        async with self._bus:
            while True:
                numbers = range(self.sent, min(self.sent + self._batch, self.allowed))
                keys = defaultdict(list)
                for number in numbers:
                    keys[key_of(number, self._messages)].append(number)
                async with anyio.create_task_group() as tasks:
                    for each in keys.items():
                        tasks.start_soon(self._submit, *each)
                self.sent = numbers.stop
                await anyio.sleep(_PAUSE)

    async def all_through(self, but_waiting: bool) -> bool:
        with suppress(BrokerError):
            is_sent, stats = self.sent == self.allowed, await self._queue.stats()
            return is_sent and not stats.queued and not stats.running
        return False

    async def record_ends(self) -> None:
        """Call it while the workers still run, since they publish the endings."""
        for number in range(self.sent):
            with suppress(UnknownJob):
                if (status := await self._queue.status(str(number))).state == "done":
                    self._journal.write(
                        Finished(status.ended_at.timestamp(), status.result, number)
                    )
        async with consume(self._bus, f"{JOBS}.finished", start="earliest") as endings:
            with anyio.move_on_after(_QUIET) as quiet:
                async for message in endings:
                    ending, quiet.deadline = message.json(), anyio.current_time() + _QUIET
                    as_what = f"{message.uuid} {ending['state']} {ending['attempts']}"
                    self._journal.write(Announced(int(ending["job_id"]), as_what))
                    message.ack()

    async def _submit(self, key: str, numbers: list[int]) -> None:
        for number in numbers:
            while True:
                with suppress(BrokerError):
                    await self._queue.submit(number, key=key, job_id=str(number))
                    break
                await anyio.sleep(_PAUSE)
            self._journal.write(Sent(time.time(), number))
