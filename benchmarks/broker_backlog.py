"""Backlogs of orders with 1,000 keys in RabbitMQ and NATS, and the race to drain them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import aio_pika
import nats
from anyio.from_thread import BlockingPortal, start_blocking_portal

from benchmarks.broker_contenders import GROUP, QUEUE, TOPIC, headrace
from benchmarks.environments import PEERS
from benchmarks.orders import ORDER_JSON
from benchmarks.rounds import Comparison, against_peers, only_fastest, paired
from benchmarks.trial import Backlog, throughput
from headrace import Message
from headrace.pubsub import from_url

_KEYS = 1000


class RabbitBacklog:
    """A quorum queue, filled again for each trial.

    AMQP shows only what has not been handed out. Once a contender's window is full, it is handed
    one message for each that it acks. So the clock runs from then until the queue is empty.
    """

    def __init__(self, portal: BlockingPortal, url: str, size: int) -> None:
        self.size = self._filled = size
        self._call, self._url = portal.call, url
        self._connection = portal.call(aio_pika.connect, url)
        self._channel = portal.call(self._connection.channel)

    def rewind(self) -> None:
        self._call(self._refill)

    def begun(self) -> bool:
        self.size = self._waiting()
        return self.size < self._filled - 2000

    def drained(self) -> bool:
        return not self._waiting()

    def close(self) -> None:
        self._call(self._connection.close)

    def _waiting(self) -> int:
        queue = self._call(partial(self._channel.declare_queue, QUEUE, passive=True))
        return queue.declaration_result.message_count

    async def _refill(self) -> None:
        async with from_url(self._url) as bus:
            await bus.delete_group(TOPIC, GROUP)
            async with bus.subscribe(TOPIC, group=GROUP):
                pass
        await _fill(self._url, self._filled)


class NatsBacklog:
    """A stream on disk. Each contender makes its own consumer."""

    def __init__(self, portal: BlockingPortal, url: str, size: int) -> None:
        self.size, self._call = size, portal.call
        portal.call(_fill, url, size)
        self._client = portal.call(nats.connect, url)
        self._jetstream = self._client.jetstream()

    def rewind(self) -> None:
        with suppress(nats.js.errors.NotFoundError):
            self._call(self._jetstream.delete_consumer, TOPIC, GROUP)

    def begun(self) -> bool:
        with suppress(nats.js.errors.NotFoundError):
            return self._consumer().delivered.stream_seq > 0
        return False

    def drained(self) -> bool:
        consumer = self._consumer()
        return consumer.delivered.stream_seq == self.size and not consumer.num_ack_pending

    def close(self) -> None:
        self._call(self._client.close)

    def _consumer(self) -> nats.js.api.ConsumerInfo:
        return self._call(self._jetstream.consumer_info, TOPIC, GROUP)


def race(
    title: str,
    rounds: int,
    url: str,
    backlog_of: Callable[[BlockingPortal, str], Backlog],
    peers: Mapping[str, Callable],
    repid: Callable,
) -> Iterator[Comparison]:
    """headrace, with keys in order and without, beside peers that keep no order."""
    unordered = "headrace, order_by=None"
    with start_blocking_portal() as portal:
        backlog = backlog_of(portal, url)

        def rate(contender: Callable, *where: object, **settings: object) -> float:
            return throughput(partial(contender, url, **settings), backlog, 1, *where)

        repids = {
            f"Repid, tasks_limit={limit}": partial(rate, repid, PEERS["repid"], tasks_limit=limit)
            for limit in (100, 1000)
        }
        trials = {name: partial(rate, peer) for name, peer in peers.items()} | repids
        trials["headrace"] = partial(rate, headrace)
        trials[unordered] = partial(rate, headrace, order_by=None)
        rates = only_fastest(repids, paired(rounds, trials))
        backlog.close()
    without_order = rates.pop(unordered, [])
    yield from against_peers(f"{title}, keys in order", "msg/s", rates)
    rates["headrace"] = without_order
    yield from against_peers(f"{title}, order_by=None", "msg/s", rates)


async def _fill(url: str, size: int) -> None:
    async with from_url(url) as bus:
        await bus.publish(TOPIC, *(Message(ORDER_JSON, key=str(n % _KEYS)) for n in range(size)))
