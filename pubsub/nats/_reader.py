"""A private reader. Its place is a time, which still holds if the stream is made again."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import UTC, datetime

from headrace import Message
from headrace.lowlevel import Log
from headrace.pubsub._link import Link
from headrace.pubsub.nats._connection import SECOND, Connection, nanoseconds_of
from headrace.pubsub.nats._wire import Puller

_LEASE = 6.0  # It holds nothing, so this only times its pulls.
_UNRECORDED = {"deliver_policy": "by_start_time", "ack_policy": "none", "num_replicas": 1}
_UNRECORDED |= {"mem_storage": True, "inactive_threshold": 60 * SECOND}


class Reader(Puller):
    """Reads from a consumer that takes no acks, and makes another if it misses a message.

    Unless it `follows` the topic, it ends when it has caught up.

    Attributes:
        count: How many messages there were to read, when it began.
        first: The sequence number from which it began.
    """

    def __init__(self, topic: str, since: float, follows: bool, link: Link[Connection]) -> None:
        super().__init__(link, _LEASE, None, Log(topic=topic))
        self._topic, self._follows, self._consumer = topic, follows, ""
        self._since = int(min(max(since, 0), 2**33) * SECOND)

    async def commit(self, messages: Sequence[Message]) -> None:
        """A private reader leaves no trace."""

    async def _join(self) -> None:
        await self._link.run(self._begin)

    def _renewing(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()  # `history` reads in a generator, where no task group may be open.

    async def _leave(self) -> None:
        await self._stop_pulling()
        if self._link.current:
            await self._link.run(self._delete)

    async def _begin(self, connection: Connection) -> None:
        await self._delete(connection)
        stream = await connection.stream(self._topic)
        self._since = min(self._since, nanoseconds_of(stream["state"]["last_ts"]) + 1)
        since = datetime.fromtimestamp(self._since // SECOND, UTC)
        name, stream_name = f"private~{secrets.token_hex(8)}", stream["config"]["name"]
        config = _UNRECORDED | {"name": name, "filter_subject": self._topic}
        config["opt_start_time"] = f"{since:%Y-%m-%dT%H:%M:%S}.{self._since % SECOND:09}Z"
        self._consumer, self._next_delivery = f"{stream_name}.{name}", 1
        made = await connection.store_consumer("CREATE", self._consumer, config)
        self.count, self.first = made["num_pending"], made["delivered"]["stream_seq"] + 1

    async def _fill(self, wanted: int, connection: Connection) -> None:
        found = await self._link.run(lambda on: on.call(f"CONSUMER.INFO.{self._consumer}"))
        if found is None or found["delivered"]["consumer_seq"] + 1 != self._next_delivery:
            await self._join()
        elif count := wanted if self._follows else min(wanted, found["num_pending"]):
            await self._pull(connection, self._consumer, count)
        else:
            self.end()

    async def _delete(self, connection: Connection) -> None:
        if self._consumer:
            await connection.call(f"CONSUMER.DELETE.{self._consumer}")

    def _receive(self, message: Message) -> None:
        if message.receipt.delivery == self._next_delivery:
            self._next_delivery += 1
            self._since = message.receipt.time + 1
            self._buffer.append(message)
