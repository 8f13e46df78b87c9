"""A group on the server: a durable consumer, and two records in a stream that all groups share."""

import secrets
from base64 import b64decode
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from nats.errors import NoRespondersError

from headrace import BrokerError
from headrace.pubsub.nats._connection import FOREVER, SECOND, Connection, name_for

_RECORDS = "_headrace"
_DURABLE = "DURABLE.CREATE"


class Group:
    """Finds, makes and deletes a group. All but `find` need `find` to have found the stream.

    Attributes:
        consumer: `stream.name`, as JetStream's requests take it.
    """

    def __init__(self, topic: str, group: str) -> None:
        self.topic, self.name = topic, group
        self.stream = self.consumer = ""
        self._names = name_for("topic", topic), name_for("group", group)
        self.write_deliveries = partial(self.write, "deliveries", None)
        self._presence = "{}_members.{}.{}".format(_RECORDS, *self._names)

    async def find(self, connection: Connection) -> Any:
        """The consumer's description, or None."""
        if self.consumer and (found := await connection.call(f"CONSUMER.INFO.{self.consumer}")):
            return found
        if (stream := await connection.find_stream(self.topic)) is None:
            return None
        self.stream, (topic, group) = stream["config"]["name"], self._names
        # In a stream of several topics, one group's name may be needed for each.
        self.consumer = f"{self.stream}.{group}" + (f"~~{topic}" if self.stream != topic else "")
        return await connection.call(f"CONSUMER.INFO.{self.consumer}")

    async def join(self, connection: Connection, lease: float, at_end: bool) -> Any:
        """The consumer's description. It is made if need be, and set to lose nothing."""
        state = (await connection.stream(self.topic))["state"]
        if (found := await self.find(connection)) is None:
            return await self.make(connection, lease, state["last_seq"] * at_end + 1)
        config = found["config"]
        if config["ack_policy"] != "explicit" or "deliver_subject" in config:
            reason = f"{self.consumer} is not a pull consumer with explicit acks: use another group"
            raise BrokerError(reason, permanent=True)
        if config | _limits(lease) != config and not config.get("backoff"):
            return await connection.store_consumer(_DURABLE, self.consumer, config | _limits(lease))
        return found

    async def make(self, connection: Connection, lease: float, first: int) -> Any:
        """Make the consumer, to read from the sequence number `first`."""
        config = _limits(lease) | {"durable_name": self.consumer.partition(".")[2]}
        config |= {"description": self.name, "filter_subject": self.topic, "ack_policy": "explicit"}
        config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": first}
        try:
            return await connection.store_consumer(_DURABLE, self.consumer, config)
        except BrokerError:  # Another member may have made it first, from an earlier message.
            if found := await self.find(connection):
                return found
            raise

    async def delete(self, connection: Connection) -> None:
        """Delete the consumer and its record of deliveries."""
        if await self.find(connection):
            await connection.call(f"CONSUMER.DELETE.{self.consumer}")
            await connection.call(f"STREAM.PURGE.{_RECORDS}", filter=self._subject("deliveries"))

    async def be_present(self, connection: Connection) -> Any:
        """Answer `has_members`, until the returned subscription ends."""

        async def answer(question: Any) -> None:
            await question.respond(b"")

        return await connection.client.subscribe(self._presence, cb=answer)

    async def has_members(self, connection: Connection) -> bool:
        """Whether any member is connected."""
        try:
            await connection.client.request(self._presence, timeout=FOREVER)
        except NoRespondersError:
            return False
        return True

    async def read(self, kind: str, connection: Connection) -> tuple[int, bytes]:
        """A record's revision and contents. A missing one is empty, at revision 0."""
        found = await connection.call(
            f"STREAM.MSG.GET.{_RECORDS}", last_by_subj=self._subject(kind)
        )
        stored = found["message"] if found else {}
        return stored.get("seq", 0), b64decode(stored.get("data", ""))

    async def write(self, kind: str, over: int | None, data: bytes, connection: Connection) -> bool:
        """Replace a record. With `over`, only if it is still at that revision."""
        if not over:
            await connection.stream(f"{_RECORDS}.>", _RECORDS, max_msgs_per_subject=1)
        headers = None if over is None else {"Nats-Expected-Last-Subject-Sequence": str(over)}
        return await connection.request(self._subject(kind), data, headers) is not None

    async def read_deliveries(self, connection: Connection) -> bytes:
        """The record of deliveries."""
        return (await self.read("deliveries", connection))[1]

    def _subject(self, kind: str) -> str:
        return "{}.v1.{}.{}.{}".format(_RECORDS, kind, *self._names)


class Turn:
    """The right to read a group that keeps its keys in order, which one member has at a time.

    Its holder keeps rewriting a record. Another takes over when that has not changed for a lease.
    """

    def __init__(self, group: Group, lease: float) -> None:
        self.is_ours = False
        self._group = group
        self._claim = msgspec.json.encode({"member": secrets.token_hex(8), "lease": lease})
        self._seen = 0, monotonic()

    async def take(self, connection: Connection) -> bool:
        """Renew the turn, or take it if it is free. Returns False once if it has been lost."""
        revision, claim = await self._group.read("turn", connection)
        if revision != self._seen[0]:
            # Or a process that never runs for a whole lease could never take over.
            age = await _age_of(revision, connection) if claim and not self._seen[0] else 0
            self._seen = revision, monotonic() - age
        lease = msgspec.json.decode(claim)["lease"] if claim else 0
        is_free = not self.is_ours and monotonic() - self._seen[1] >= lease
        write = partial(self._group.write, "turn", revision, self._claim, connection)
        self.is_ours = (claim == self._claim or is_free) and await write()
        return self.is_ours

    async def give_up(self, connection: Connection) -> None:
        """Free the turn, if it is this member's."""
        revision, claim = await self._group.read("turn", connection)
        if claim == self._claim:
            await self._group.write("turn", revision, b"", connection)


async def _age_of(revision: int, connection: Connection) -> float:
    """How long ago a record was written, by the server's clock; or 0 if it has been replaced."""
    probe = await connection.request(f"{_RECORDS}.v1.clock", b"")
    now, then = [await connection.time_at(_RECORDS, each) for each in (probe["seq"], revision)]
    return max(now - then, 0) / SECOND if now and then else 0


def _limits(lease: float) -> dict[str, Any]:
    # By default, 1,000 messages that wait for another attempt would stop the whole group.
    return {"ack_wait": int(lease * SECOND), "max_ack_pending": -1}
