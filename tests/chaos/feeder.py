"""The publisher at the head of the pipeline. It suffers the same faults as the workers."""

import time
from collections.abc import Sequence

import anyio

from headrace import BrokerError, Message, PublishError
from headrace.pubsub import from_url
from tests.chaos.load import key_of
from tests.chaos.record import STAGES, TOPICS, Journal, Sent, number_in, payload
from tests.chaos.target import Target

_BATCH = 150  # more than the keys, so that one publish holds messages that must stay in order
_PAUSE = 0.04


class Feeder:
    """Publishes numbered messages in order, for as long as they are below `allowed`."""

    def __init__(self, target: Target, journal: Journal) -> None:
        self.allowed = self._sent = 0
        self._bus = from_url(target.url, **target.options)
        self._journal = journal

    async def run(self) -> None:
        async with self._bus:
            while True:
                numbers = range(self._sent, min(self._sent + _BATCH, self.allowed))
                await self._publish(
                    [Message(payload(TOPICS[0], n), key=key_of(n)) for n in numbers]
                )
                self._sent = numbers.stop
                await anyio.sleep(_PAUSE)

    async def all_through(self, but_set_aside: bool) -> bool:
        """Whether the broker shows no work left. This paces the run; the checker judges it."""
        if self._sent < self.allowed:
            return False
        for stage, (topic, _) in STAGES.items():
            try:
                left = await self._bus.backlog(topic, stage)
            except BrokerError:
                return False
            if left is None or left.waiting + left.pending > but_set_aside * left.set_aside:
                return False
        return True

    async def _publish(self, messages: Sequence[Message]) -> None:
        """Send again only what an error calls unsent, and so put that list to the test."""
        while messages:
            unsent: Sequence[Message] = ()
            try:
                await self._bus.publish(TOPICS[0], *messages)
            except PublishError as error:
                unsent = error.unsent
            except BrokerError:
                unsent = messages
            now, failed = time.time(), set(map(id, unsent))
            confirmed = [message for message in messages if id(message) not in failed]
            self._journal.write(*(Sent(now, number_in(m.payload)) for m in confirmed))
            if messages := unsent:
                await anyio.sleep(_PAUSE)
