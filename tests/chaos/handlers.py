"""A stage's function, in each of the forms that a handler can take. All record the same calls."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from headrace import AlreadyHandled, Message, in_batches
from tests.chaos.effects import Effects
from tests.chaos.load import LEASE, fails_in_an_outage, has_effect, trouble_with
from tests.chaos.orders import Orders
from tests.chaos.record import STAGES, Began, Ended, Journal, number_in, payload

LONGEST_CALL = 0.02
WAITING_SHARE = 0.1  # of the calls. The others only yield, so that batches are large.
FAILURE_RATE = 0.002
SLOW_CALL = 0.4 * LEASE  # long enough to need a renewal
FAILING_ATTEMPTS = 4
BATCH = 16


class Relay:
    def __init__(self, orders: Orders, effects: Effects | None) -> None:
        self._orders = orders
        self._effects = effects
        self._journal = Journal(Path(orders.directory), orders.name)
        self._chance = random.Random(f"{orders.seed} {orders.name}")

    def function(self) -> Callable:
        if self._orders.handler == "batches":
            return in_batches(self._in_a_batch, size=BATCH, wait=LONGEST_CALL)
        return {"async": self._awaiting, "def": self._in_a_thread}[self._orders.handler]

    async def _awaiting(self, message: Message) -> bytes | None:
        with self._recorded(message):
            await asyncio.sleep(self._length_of(message))
            if self._orders.ack_early:
                await self._orders.wait_while_held(number_in(message.payload))
            self._maybe_fail(message)
            if self._has_effect(message):
                return await self._effects.apply(message)
            return self._output(message)

    def _in_a_thread(self, message: Message) -> bytes | None:
        with self._recorded(message):
            time.sleep(self._length_of(message))
            self._maybe_fail(message)
            if self._has_effect(message):
                return anyio.from_thread.run(self._effects.apply, message)
            return self._output(message)

    async def _in_a_batch(self, messages: list[Message]) -> list:
        """A message behind a failed one of its key gets a result, and no call on record.

        So if the router acks that message or stores that result, the checker fails the run.
        """

        async def handle(places: list[int]) -> None:
            for place in places:
                try:
                    results[place] = await self._awaiting(messages[place])
                except AlreadyHandled:
                    results[place] = None
                except Exception as error:
                    results[place] = error
                    return

        if self._chance.random() < FAILURE_RATE:
            raise RuntimeError("the whole batch failed on purpose")
        results, keys = [self._output(message) for message in messages], defaultdict(list)
        for place, message in enumerate(messages):
            keys[message.key].append(place)
        async with anyio.create_task_group() as tasks:
            for places in keys.values():
                tasks.start_soon(handle, places)
        return results

    @contextmanager
    def _recorded(self, message: Message) -> Iterator[None]:
        call = (self._orders.name, self._orders.stage, message.key, number_in(message.payload))
        succeeded = False
        self._journal.write(Began(time.time(), *call))
        try:
            yield
            succeeded = True
        except AlreadyHandled:
            succeeded = True
            raise
        finally:
            self._journal.write(Ended(time.time(), *call, succeeded))

    def _length_of(self, message: Message) -> float:
        if self._trouble_with(message) == "slow":
            return SLOW_CALL
        return self._chance.uniform(0, LONGEST_CALL) if self._chance.random() < WAITING_SHARE else 0

    def _maybe_fail(self, message: Message) -> None:
        if self._orders.ack_early:
            return  # so that whatever is lost is lost to a fault
        number = number_in(message.payload)
        if fails_in_an_outage(number, self._orders.messages) and self._orders.outage.exists():
            (self._orders.outage / message.key).touch()
            raise RuntimeError("failed in an outage")
        is_troubled = self._trouble_with(message) == "fails" and message.attempt <= FAILING_ATTEMPTS
        if is_troubled or self._chance.random() < FAILURE_RATE:
            raise RuntimeError("failed on purpose")

    def _trouble_with(self, message: Message) -> str | None:
        return trouble_with(number_in(message.payload), self._orders.stage)

    def _has_effect(self, message: Message) -> bool:
        return bool(self._effects) and has_effect(number_in(message.payload), self._orders.messages)

    def _output(self, message: Message) -> bytes:
        return payload(STAGES[self._orders.stage][1], number_in(message.payload))
