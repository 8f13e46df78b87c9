"""The store's records, in a hash for each space. Concurrent calls share a script."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import BrokerError
from headrace.backend import (
    Change,
    Merger,
    Records,
    Reservation,
    Verdict,
    check_outgoing,
    decode_text,
    encode_text,
)
from headrace.lowlevel import check_name
from headrace.pubsub.redis._names import delay_keys, prefix_for
from headrace.pubsub.redis._refusals import LoginError, RefusedError
from headrace.pubsub.redis._scripts import lua, pack
from headrace.pubsub.redis._server import Server
from headrace.pubsub.redis._writer import Writer

# A script stops the whole server while it runs, so each is kept to a few milliseconds.
_BATCH_RECORDS = 200
_BATCH_BYTES = 4 * 1024 * 1024


class _Call(NamedTuple):
    method: str
    space: str
    keys: Sequence[str]
    arguments: list[Any]
    size: int = 0
    publishes: bool = False


class RedisStore:
    """The methods of `Store`."""

    def __init__(self, server: Server, writer: Writer) -> None:
        self._server = server
        self._writer = writer
        self._merger = Merger(self._send, _share_of)
        self._has_slots = False

    async def read(self, space: str, keys: Sequence[str] | None, prefix: str) -> Records:
        """As `Store.read_records`."""
        wanted = keys is not None and list(map(encode_text, keys))
        call = _Call("read", space, keys or (), [wanted, encode_text(prefix)])
        seconds, microseconds, *found = await self._call(call)
        values = dict(zip(map(decode_text, found[::2]), found[1::2], strict=True))
        return Records(values, int(seconds) + int(microseconds) / 1e6)

    async def write(self, space: str, change: Change) -> bool:
        """As `Store.write_records`."""
        any_delayed = check_outgoing(change.publish, can_delay=True)
        arguments = [
            list(map(encode_text, change.expect)),
            [value is not None and value for value in change.expect.values()],
            list(map(encode_text, change.put)),
            list(change.put.values()),
            change.ttl is not None and math.ceil(change.ttl * 1000),
            [encode_text(key) for key in change.delete if key not in change.put],
            self._writer.encode(space, change.publish, any_delayed),
        ]
        keys = [*change.expect, *change.put, *change.delete]
        size = sum(map(len, change.put.values())) + sum(len(m.payload) for m in change.publish)
        call = _Call("write", space, keys, arguments, size, bool(change.publish))
        return bool(await self._call(call))

    async def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """As `Store.reserve`."""
        uses = [use._asdict() | {"key": encode_text(use.key)} for use in reservation.uses]
        call = _Call("reserve", space, reservation.keys, [uses, *reservation[1:]])
        now, wait, *key = await self._call(call)
        return Verdict(float(now), float(wait), *map(decode_text, key))

    async def _call(self, call: _Call) -> Any:
        check_name("space", call.space)
        self._server.topologies.get()  # It refuses any event loop but asyncio's.
        while True:
            space = call.space if self._has_slots or call.publishes else ""
            reply = await self._merger.call(f"{call.publishes} {space}", call)
            if reply is not None:
                return reply

    async def _send(self, _: str, calls: list[_Call]) -> list[Any]:
        """A reply for each call; or None for each, once Redis turns out to be a cluster."""
        keys, packed = delay_keys(calls[0].space) if calls[0].publishes else [], []
        for call in calls:
            records, first = prefix_for("store:v1", call.space), len(keys) + 1
            kind, released = _released_keys(call.space, call.keys)
            keys += [records, f"{records}:index", *released]
            packed.append([call.method, first, len(keys), kind, *call.arguments])
        try:
            return list(await self._server.run(lua("store"), keys, pack(packed)))
        except LoginError as error:
            raise BrokerError(str(error), permanent=True) from None
        except RefusedError as error:
            if error.code == "CROSSSLOT" and len({call.space for call in calls}) > 1:
                self._has_slots = True
                return [None] * len(calls)
            raise BrokerError(str(error), permanent=error.denied) from None


def _share_of(call: _Call) -> float:
    return max((len(call.keys) or 1) / _BATCH_RECORDS, call.size / _BATCH_BYTES)


def _released_keys(space: str, keys: Sequence[str]) -> tuple[str, list[str]]:
    """The kind of what release 0.1 kept for this space, and its keys, all in its slot."""
    if space.startswith("headrace:deduplicate:v1:"):
        return "deduplicate", [space]
    if space.startswith("headrace.cron.v1:"):
        return "schedule", [f"{prefix_for('delayed:v1', space)}:number"]
    if space.startswith("headrace.telegram.v1:"):
        return "spool", [f"{prefix_for('once:v1', space)}:uuids"]
    if space.startswith("headrace:throttle:v1:"):
        tagged = space if "}" in space else f"headrace:throttle:v1:{{{space}}}"
        return "throttle", [space, f"{tagged}:spent"]
    if space.startswith("headrace:telegram-limits:v1:{"):
        return "telegram", [f"{space}:{key}" for key in keys]
    return "", []
