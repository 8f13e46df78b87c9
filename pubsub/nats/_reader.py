"""A private reader. Its place is a time, which still holds if the stream is made again."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from headrace import Message
from headrace.backend import release
from headrace.pubsub._link import Link
from headrace.pubsub.nats._connection import SECOND, Connection, nanoseconds_of
from headrace.pubsub.nats._pulls import Pulls

_PULL_SECONDS = 2.0
_UNRECORDED = {"deliver_policy": "by_start_time", "ack_policy": "none", "num_replicas": 1}
_UNRECORDED |= {"mem_storage": True, "inactive_threshold": 60 * SECOND}


class Reader:
    """Reads from a consumer that takes no acks, and makes another if it misses a message.

    Unless it `follows` the topic, it ends when it has caught up.

    Attributes:
        count: How many messages there were to read, when it began.
        first: The sequence number from which it began.
    """

    def __init__(self, topic: str, since: float, follows: bool, link: Link[Connection]) -> None:
        self._pulls = Pulls(link, self._receive, _PULL_SECONDS)
        self.end = self._pulls.end
        self._link = link
        self._topic = topic
        self._since = int(min(max(since, 0), 2**33) * SECOND)
        self._follows = follows
        self._buffer: list[Message] = []

    async def __aenter__(self) -> "Reader":
        await self._pulls.step(self._begin)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._link.current:
            await release(partial(self._pulls.step, self._delete))

    async def fetch(self, limit: int) -> Sequence[Message]:
        await self._pulls.until(lambda: self._buffer, partial(self._pull, limit))
        batch, self._buffer = self._buffer[:limit], self._buffer[limit:]
        return batch

    async def commit(self, messages: Sequence[Message]) -> None:
        """A private reader leaves no trace."""

    async def _begin(self, connection: Connection) -> None:
        stream = await connection.stream(self._topic)
        self._since = min(self._since, nanoseconds_of(stream["state"]["last_ts"]) + 1)
        since = datetime.fromtimestamp(self._since // SECOND, UTC)
        name, stream_name = f"private~{secrets.token_hex(8)}", stream["config"]["name"]
        config = _UNRECORDED | {"name": name, "filter_subject": self._topic}
        config["opt_start_time"] = f"{since:%Y-%m-%dT%H:%M:%S}.{self._since % SECOND:09}Z"
        self._consumer, self._next_delivery = f"{stream_name}.{name}", 1
        made = await connection.store_consumer("CREATE", self._consumer, config)
        self.count, self.first = made["num_pending"], made["delivered"]["stream_seq"] + 1

    async def _pull(self, count: int, connection: Connection) -> None:
        found = await connection.call(f"CONSUMER.INFO.{self._consumer}")
        if self._pulls.is_open or self._buffer:
            return
        if found is None or found["delivered"]["consumer_seq"] + 1 != self._next_delivery:
            await self._delete(connection)
            await self._begin(connection)
        elif count := count if self._follows else min(count, found["num_pending"]):
            await self._pulls.ask(connection, self._consumer, count)
        else:
            self.end()

    async def _delete(self, connection: Connection) -> None:
        await self._pulls.aclose(connection)
        await connection.call(f"CONSUMER.DELETE.{self._consumer}")

    def _receive(self, message: Message) -> None:
        if message.receipt.delivery == self._next_delivery:
            self._next_delivery += 1
            self._since = message.receipt.time + 1
            self._buffer.append(message)
