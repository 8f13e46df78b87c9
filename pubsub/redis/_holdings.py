"""The entries that a member holds: acking them, handing them back, and letting them go."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import anyio

from headrace import EarlierError, Message
from headrace.backend import HandBack, Lease, decode_text, encode_text
from headrace.lowlevel import Log, delivery_of
from headrace.pubsub.redis import _wire
from headrace.pubsub.redis._group import ALONE, MOST_ENTRIES, Group, lane_of
from headrace.pubsub.redis._readers import PAGE, WENT_BACK
from headrace.pubsub.redis._refusals import RefusedError
from headrace.pubsub.redis._trail import witness_of

_LONGEST_WAIT = 1e11  # seconds; Lua must be able to count the milliseconds


class Holdings:
    """One consumer's pending entries.

    Each has the witness of the fetch that brought it, and a script that names it checks that. If
    the stream has lost an entry, the message is the only copy. It is then still handled, but is no
    longer held, so nothing is ever done to its id.

    Attributes:
        lanes: The lane in which each was given, in order, for those that have one.
        has_unheld: Whether Redis may list entries for this consumer that are not held.
        made_due: Whether an ack or a hand-back may have left something to fetch.
        attributes_crashes: Whether a crash is to count against one chosen entry alone.
        orders_by_key: Whether the handler's order goes by the entries' own keys.
        claiming: Locked from when entries are asked for until they are held.
    """

    def __init__(self, group: Group, rejoin: Callable[[], Awaitable[None]], log: Log) -> None:
        self.lanes: dict[bytes, bytes] = {}
        self.lease: Lease[bytes] = Lease(group.lease_ms / 1000, self._lost, self.lanes.__contains__)
        self.has_unheld = self.made_due = self.attributes_crashes = self.orders_by_key = False
        self.claiming = anyio.Lock(fast_acquire=True)
        self._held = self.lease.held
        self._group = group
        self._rejoin = rejoin
        self._log = log
        self._witnesses: dict[bytes, bytes] = {}
        self._with_failure: set[bytes] = set()
        self._suspects: list[Message] | None = None

    def take(
        self, messages: list[Message], witness: bytes, asked_at: float, lanes: dict[bytes, bytes]
    ) -> list[Message]:
        """Hold what a command sent at `asked_at` brought, and return what is new here."""
        held, new = self._held, {message.receipt: message for message in messages}
        # They must not start if they may be lost already, or if earlier ones were let go.
        if new and (monotonic() - asked_at > self.lease.seconds / 2 or (lanes and self.has_unheld)):
            self.has_unheld = True
            return []
        if not held:
            self.lease.renewed(asked_at)
        for entry_id in held.keys() & new.keys():
            if _is_same(held[entry_id], new[entry_id]):
                del new[entry_id]
        held.update(new)
        self.lanes.update(lanes)
        self._witnesses.update(dict.fromkeys(new, witness))
        return list(new.values())

    def restore_failure(self, message: Message, stored: bytes) -> None:
        """Give a message the attempt and the error with which it was handed back."""
        _due, message.attempt, message.last_error = read_failure(stored)
        self._with_failure.add(message.receipt)

    async def commit(self, messages: Sequence[Message]) -> None:
        """Ack the entries, and free the lanes that they finish."""
        for start in range(0, len(messages), MOST_ENTRIES):
            await self._recovering(partial(self._ack, messages[start : start + MOST_ENTRIES]))

    async def commit_with(
        self, inputs: Sequence[tuple[Message, object]], keys: list[str], streams: list[int]
    ) -> None:
        """Ack each input and store its outputs in one step, as commit_with.lua describes."""

        async def step() -> None:
            items = []
            for message, outputs in inputs:
                fetched = delivery.fetched if (delivery := delivery_of(message)) else message
                if self._ids_of([fetched]):
                    items.append((fetched.receipt, outputs))
                elif not fetched.withdrawn:
                    items.append((b"", outputs))
            await self._run("commit_with", [streams, items], [i for i, _ in items if i], keys)

        await self._recovering(step)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Set the messages aside, each with what is held behind it in its key."""
        for start in range(0, len(keys), MOST_ENTRIES):
            async with self.claiming:
                step = partial(self._hand_back, keys[start : start + MOST_ENTRIES])
                await self._recovering(step)

    async def renew(self) -> None:
        """Renew what is still ours, and withdraw what is not."""
        await self._recovering(self._renew)

    async def blame(self, message: Message | None) -> None:
        """Count the present delivery of `message`, and uncount that of the others."""
        suspects = [] if message is None else [message]
        self.attributes_crashes = True
        async with self.claiming:  # One that is on its way has counted what it brings.
            spared = list(self._held.values()) if self._suspects is None else self._suspects

        async def step() -> None:
            counts = {i: (self._held[i].deliveries or 1) - 1 for i in self._ids_of(spared)}
            counts |= {i: self._held[i].deliveries or 1 for i in self._ids_of(suspects)}
            if counts:
                await self._run("recount", counts, counts, [])

        await self._recovering(step)
        self._suspects = suspects

    async def release_unheld(self) -> None:
        """Let go of the entries that are listed for us, but not held."""
        async with self.claiming:
            self.has_unheld, asked_at = False, monotonic()
            try:
                staying = {entry_id: self.lanes.get(entry_id, b"") for entry_id in self._held}
                await self._release(staying, {}, None)
                await self.renew()
            except BaseException:
                self.has_unheld = True
                raise
            self.lease.renewed(asked_at)

    async def leave(self) -> None:
        """Let go of every entry, as if it had never been delivered here, and leave the group."""
        counts = {entry_id: message.deliveries or 1 for entry_id, message in self._held.items()}
        self._drop(counts)
        await self._release({}, counts, self._group.member)

    async def read_again_from(self, position: tuple[int, int]) -> None:
        """The group has gone back, so what is held from there on will come again, in order."""
        await self._reconcile()
        self.lease.give_up([i for i in self.lanes if _wire.position_of(i) >= position])

    def report_deleted(self, count: int) -> None:
        """Log that so many pending entries are no longer in the stream."""
        if count:
            self._log.error("entries were trimmed or deleted before their ack", entries=count)

    async def _reconcile(self) -> None:
        """Compare what is held with the stream, and stop holding what that has lost."""
        topic, messages, lost = self._group.topic, list(self._held.values()), 0
        for start in range(0, len(messages), PAGE):
            page = messages[start : start + PAGE]
            reads = [("XRANGE", topic, message.receipt, message.receipt) for message in page]
            replies = await self._group.server.pipeline(reads, at=topic)
            for message, entries in zip(page, replies, strict=True):
                ids = self._ids_of([message])
                if entries and _is_same(message, _wire.decode(topic, entries, None)[0]):
                    self._witnesses.update(dict.fromkeys(ids, witness_of(entries[0])))
                else:
                    self._lost(ids)
                    lost += len(ids)
        self._log.warning(WENT_BACK, held_but_no_longer_stored=lost)

    async def _ack(self, messages: Sequence[Message]) -> None:
        if not (ids := self._ids_of(messages)):
            return
        if self.lanes.keys().isdisjoint(ids):
            await self._run("ack", ids, ids, [])
        else:
            lanes = [self.lanes.get(entry_id, b"") for entry_id in ids]
            failed = list(self._with_failure.intersection(ids)) if self._with_failure else []
            made_due, lost = await self._run("ack_lanes", [ids, lanes, failed], ids)
            self.made_due |= bool(made_due)
            self.has_unheld |= bool(lost)
        self._drop(self._ids_of(messages))  # One that was given again meanwhile stays.

    async def _hand_back(self, keys: Sequence[HandBack]) -> None:
        held, lanes = self._held, self.lanes
        runs = [
            (each, self._ids_of([each.message, *each.behind()]))
            for each in keys
            if self._ids_of([each.message])
        ]
        leaving = {entry_id: held[entry_id] for _, run in runs for entry_id in run}
        lasts = {lane: entry_id for entry_id, lane in lanes.items() if entry_id not in leaving}
        lasts.pop(ALONE, None)

        def describe(entry_id: bytes) -> tuple[object, ...]:
            lane = lanes.get(entry_id, b"")
            return entry_id, held[entry_id].deliveries or 1, lane, lasts.get(lane, b"")

        items = [
            (
                ALONE if each.key is None else lane_of(each.key),
                math.ceil(min(max(each.due - monotonic(), 0), _LONGEST_WAIT) * 1000),
                encode_text(_failure_of(each)),
                list(map(describe, run)),
            )
            for each, run in runs
        ]
        try:
            deleted, lost, staying = await self._run("hand_back", items, leaving)
        except BaseException:
            self.has_unheld = True  # If it was carried out, a renewal will withdraw them.
            raise
        self.report_deleted(deleted)
        self.made_due, self.has_unheld = True, self.has_unheld or bool(lost)
        gone = [leaving[i] for _, run in runs if run[0] not in staying for i in run]
        self._drop(self.lease.withdraw(self._ids_of(gone)))

    async def _renew(self) -> None:
        group, asked = self._group, dict(self._held)
        arguments = group.member, group.lease_ms, list(asked)
        lost = await self._run("renew", arguments, asked, [group.members])
        self.lease.give_up(self._ids_of(map(asked.__getitem__, lost)))

    async def _release(
        self, staying: dict[bytes, bytes], deliveries: dict[bytes, int], leaver: str | None
    ) -> None:
        arguments = staying, deliveries, self.orders_by_key, leaver or False
        self.report_deleted(await self._group.run("release", arguments))

    def _run(
        self, script: str, arguments: object, ids: Iterable[bytes], keys: list[str] | None = None
    ) -> Awaitable[Any]:
        return self._group.run(script, arguments, set(map(self._witnesses.__getitem__, ids)), keys)

    async def _recovering(self, step: Callable[[], Awaitable[None]]) -> None:
        """Take the step, and again if it finds that the stream went back or the group is gone."""
        try:
            await step()
        except RefusedError as error:
            if error.code == "REWOUND":
                await self._reconcile()
            elif error.code == "NOGROUP":  # With a full window, no fetch would come to notice.
                await self._rejoin()
            else:
                raise
            await step()

    def _ids_of(self, messages: Iterable[Message]) -> list[bytes]:
        """The ids of those that are held. An id may be held again, for another message."""
        get = self._held.get
        return [message.receipt for message in messages if get(message.receipt) is message]

    def _lost(self, ids: Collection[bytes]) -> None:
        self.has_unheld = True
        self._drop(ids)

    def _drop(self, ids: Collection[bytes]) -> None:
        held, lanes, witnesses = self._held, self.lanes, self._witnesses
        for entry_id in ids:
            held.pop(entry_id, None)
            del witnesses[entry_id]
        if lanes:
            for entry_id in ids:
                lanes.pop(entry_id, b"")
            if self._with_failure:
                self._with_failure.difference_update(ids)


def read_failure(stored: bytes) -> tuple[int, int, EarlierError | None]:
    """The due time in ms, the attempt and the error in a record of `failures`."""
    due, attempt, kind, text = decode_text(stored).split(" ", 3)
    error = None if kind == "none" else EarlierError(text, hopeless=kind == "hopeless")
    return int(due), int(attempt), error


def _failure_of(each: HandBack) -> str:
    if (error := each.last_error) is not None:
        return f"{each.attempt} {'hopeless' if error.hopeless else 'error'} {error}"
    return f"{each.attempt} none " if each.due else ""


def _is_same(one: Message, other: Message) -> bool:
    return (one.uuid, one.key, one.payload) == (other.uuid, other.key, other.payload)
