"""The publisher at the head of the pipeline. It suffers the same faults as the workers."""

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import anyio

from headrace import BrokerError, Message, PublishError
from headrace.pubsub import PubSub, from_url
from tests.chaos.load import delay_of, key_of
from tests.chaos.record import COPIER, STAGES, TOPICS, Delayed, Journal, Sent, number_in, payload
from tests.chaos.target import Target

_PAUSE = 0.04


class Feeder:
    """Publishes numbered messages in order, for as long as they are below `allowed`."""

    def __init__(self, target: Target, journal: Journal, messages: int, batch: int) -> None:
        self._messages, self._batch = messages, batch
        self.allowed = self.sent = 0
        self._bus = self._delayer = from_url(target.url, **target.options)
        self._groups = [(self._bus, topic, stage) for stage, (topic, _) in STAGES.items()]
        if target.delay_url:
            self._delayer = from_url(target.delay_url)
            self._groups.insert(0, (self._delayer, TOPICS[0], COPIER))
        self._journal = journal

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            for bus in {self._bus, self._delayer}:
                await stack.enter_async_context(bus)
            while True:
                numbers = range(self.sent, min(self.sent + self._batch, self.allowed))
                began = time.time()
                messages = [_message(n, key_of(n, self._messages), began) for n in numbers]
                for message in filter(_is_delayed, messages):  # in case it is never confirmed
                    self._journal.write(_due(message, began, None))
                if self._delayer is not self._bus:
                    await self._publish(self._delayer, [*filter(_is_delayed, messages)], began)
                    messages = [message for message in messages if not _is_delayed(message)]
                await self._publish(self._bus, messages, began)
                self.sent = numbers.stop
                await anyio.sleep(_PAUSE)

    async def all_through(self, but_waiting: bool) -> bool:
        """Whether the broker shows no work left. This paces the run; the checker judges it.

        With `but_waiting`, delayed messages and keys that were handed back may be left.
        """
        if self.sent < self.allowed:
            return False
        try:
            if not but_waiting and await self._delayer.count_delayed(TOPICS[0]):
                return False
            for bus, topic, group in self._groups:
                left = await bus.backlog(topic, group)
                if left is None or left.waiting + left.pending > but_waiting * left.set_aside:
                    return False
        except BrokerError:
            return False
        return True

    async def _publish(self, bus: PubSub, messages: Sequence[Message], began: float) -> None:
        """Send again only what an error calls unsent, and so put that list to the test."""
        is_repeat = False
        while messages:
            unsent: Sequence[Message] = ()
            try:
                await bus.publish(TOPICS[0], *messages)
            except PublishError as error:
                unsent = error.unsent
            except BrokerError:
                unsent = messages
            now, failed = time.time(), set(map(id, unsent))
            confirmed = [message for message in messages if id(message) not in failed]
            self._journal.write(*(Sent(now, number_in(m.payload)) for m in confirmed))
            # A try that failed may reach the broker later still, and replace a delayed message.
            for message in filter(_is_delayed, confirmed):
                self._journal.write(_due(message, began, None if is_repeat else now))
            if messages := unsent:
                is_repeat = True
                await anyio.sleep(_PAUSE)


def _message(number: int, key: str, now: float) -> Message:
    body = payload(TOPICS[0], number)
    if (delay := delay_of(number)) is None or number % 2:
        return Message(body, key=key, delay=delay)
    return Message(body, key=key, deliver_at=datetime.fromtimestamp(now + delay, UTC))


def _is_delayed(message: Message) -> bool:
    return message.delay is not None or message.deliver_at is not None


def _due(message: Message, began: float, stored_by: float | None) -> Delayed:
    earliest = began + delay_of(number := number_in(message.payload))
    return Delayed(number, earliest, stored_by and max(earliest, stored_by + (message.delay or 0)))
