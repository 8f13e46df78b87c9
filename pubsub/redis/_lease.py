"""Keeping hold of fetched entries, letting go of them, and noticing when they have been lost."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from time import monotonic

import anyio

from headrace import BrokerError, EarlierError, Message
from headrace.backend import HandBack
from headrace.lowlevel import Log, background
from headrace.pubsub.redis import _group_scripts as scripts
from headrace.pubsub.redis._group import Group, lane_of
from headrace.pubsub.redis._wire import position_of

_TRUSTED_SHARE = 0.9  # of a lease; the rest allows for clocks that tick at different rates
_LONGEST_WAIT = 1e11  # seconds; Lua must be able to count the milliseconds


class Lease:
    """One consumer's pending entries. Others may take them over if they go unrenewed for `seconds`.

    Attributes:
        held: What has been fetched and not committed, by entry id.
        lanes: The lane in which each was given, in order, for those that have one.
        has_unheld: Whether Redis may list entries for this consumer that are not in `held`.
        made_due: Whether an ack or a hand-back may have left something to fetch.
        attributes_crashes: Whether a crash is to count against one chosen entry alone.
        orders_by_key: Whether the handler's order goes by the entries' own keys.
        claiming: Held from when entries are asked for until they are in `held`.
    """

    def __init__(self, group: Group, seconds: float, log: Log) -> None:
        self.seconds = seconds
        self.held: dict[bytes, Message] = {}
        self.lanes: dict[bytes, bytes] = {}
        self.has_unheld = self.made_due = self.attributes_crashes = self.orders_by_key = False
        self.claiming = anyio.Lock(fast_acquire=True)
        self._group = group
        self._log = log
        self._with_failure: set[bytes] = set()
        self._trusted_until = 0.0
        self._suspects: list[Message] | None = None

    def take(
        self, messages: list[Message], asked_at: float, lanes: dict[bytes, bytes] | None = None
    ) -> list[Message]:
        """Hold what a command sent at `asked_at` brought, and return what is new here."""
        held = self.held
        if lanes:
            # They must not start if earlier ones were let go, or if they may be lost already.
            self.has_unheld |= monotonic() > self._trusted_from(asked_at)
            if self.has_unheld:
                return []
            self.lanes.update(lanes)
        if not held:
            self._trusted_until = self._trusted_from(asked_at)
        held.update(new := {m.receipt: m for m in messages if m.receipt not in held})
        return list(new.values())

    def restore_failure(self, message: Message, stored: bytes) -> None:
        """Give a message the attempt and the error with which it was handed back."""
        _due, attempt, kind, text = stored.decode().split(" ", 3)
        message.attempt = int(attempt)
        if kind != "none":
            message.last_error = EarlierError(text, hopeless=kind == "hopeless")
        self._with_failure.add(message.receipt)

    async def commit(self, messages: Sequence[Message]) -> None:
        """Ack the entries, and free the lanes that they finish."""
        group, ids = self._group, [message.receipt for message in messages]
        for start in range(0, len(ids), scripts.MOST_ENTRIES):
            batch = ids[start : start + scripts.MOST_ENTRIES]
            if self.lanes.keys().isdisjoint(batch):
                await group.server.call("XACK", group.topic, group.name, *batch, at=group.topic)
                continue
            lanes = [self.lanes.get(entry_id, b"") for entry_id in batch]
            failed = list(self._with_failure.intersection(batch))
            made_due, lost = await group.run(scripts.ACK, [batch, lanes, failed])
            self.made_due |= bool(made_due)
            self.has_unheld |= bool(lost)
        # One that was given again meanwhile is another message, and stays.
        self._drop([m.receipt for m in messages if self.held.get(m.receipt) is m])

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Set the messages aside, each with what is held behind it in its key."""
        for start in range(0, len(keys), scripts.MOST_ENTRIES):
            async with self.claiming:
                await self._hand_back(keys[start : start + scripts.MOST_ENTRIES])

    async def renew(self) -> None:
        """Renew what is still ours, and withdraw what is not."""
        if not self.held:
            return
        asked_at, asked = monotonic(), dict(self.held)
        try:
            async with background(self._cancel_when_untrusted):
                lost = await self._group.run(scripts.RENEW, list(asked))
        except BrokerError:
            if monotonic() + self.seconds / 3 > self._trusted_until:  # The next would be too late.
                self._withdraw(list(self.lanes), cancel=True)
            raise
        self._withdraw([i for i in lost if self.held.get(i) is asked[i]], cancel=True)
        self._trusted_until = self._trusted_from(asked_at)

    def withdraw_expired(self) -> None:
        """Past the lease, start nothing that is held. What is still ours is fetched again."""
        if monotonic() > self._trusted_until:
            unstarted = [i for i, m in list(self.held.items()) if m.withdraw(unless_started=True)]
            self._withdraw(unstarted)

    async def release_unheld(self) -> None:
        """Let go of the entries that are listed for us, but not held."""
        async with self.claiming:
            self.has_unheld = False
            try:
                staying = {entry_id: self.lanes.get(entry_id, b"") for entry_id in self.held}
                await self._release(staying, {})
                await self.renew()
            except BaseException:
                self.has_unheld = True
                raise

    async def release_all(self) -> None:
        """Let go of every entry, as if it had never been delivered here."""
        counts = {entry_id: message.deliveries or 1 for entry_id, message in self.held.items()}
        self._drop(counts)
        await self._release({}, counts)

    async def blame(self, message: Message | None) -> None:
        """Count the present delivery of `message`, and uncount that of the others."""
        suspects = [] if message is None else [message]
        self.attributes_crashes = True
        async with self.claiming:  # One that is on its way has counted what it brings.
            spared = self.held.values() if self._suspects is None else self._suspects
        counts = {m.receipt: (m.deliveries or 1) - 1 for m in spared}
        counts |= {m.receipt: m.deliveries or 1 for m in suspects}
        if counts:
            await self._group.run(scripts.RECOUNT, counts)
        self._suspects = suspects

    def report_deleted(self, count: int) -> None:
        """Log that so many pending entries are no longer in the stream."""
        if count:
            self._log.error("entries were trimmed or deleted before their ack", entries=count)

    async def _release(self, staying: dict[bytes, bytes], deliveries: dict[bytes, int]) -> None:
        arguments = staying, deliveries, self.orders_by_key
        self.report_deleted(await self._group.run(scripts.RELEASE, arguments))

    async def _cancel_when_untrusted(self) -> None:
        """No call may go on beside another of its key, as it could once the lease is out."""
        await anyio.sleep(max(self._trusted_until - monotonic(), self.seconds / 20))
        self._withdraw(list(self.lanes), cancel=True)

    async def _hand_back(self, keys: Sequence[HandBack]) -> None:
        held, lanes = self.held, self.lanes
        by_key = defaultdict(list)
        for entry_id in lanes:
            by_key[held[entry_id].key].append(entry_id)
        runs = []
        for each in keys:
            if held.get(first := each.message.receipt) is each.message:
                behind = by_key[each.key] if each.key is not None else []
                later = [i for i in behind if position_of(i) > position_of(first)]
                runs.append((each, [first, *later]))
        leaving = {entry_id: held[entry_id] for _, run in runs for entry_id in run}
        lasts = {lane: entry_id for entry_id, lane in lanes.items() if entry_id not in leaving}
        lasts.pop(scripts.ALONE, None)

        def describe(entry_id: bytes) -> tuple[object, ...]:
            lane = lanes.get(entry_id, b"")
            return entry_id, held[entry_id].deliveries or 1, lane, lasts.get(lane, b"")

        items = [
            (
                scripts.ALONE if each.key is None else lane_of(each.key),
                math.ceil(min(max(each.due - monotonic(), 0), _LONGEST_WAIT) * 1000),
                _failure_of(each),
                list(map(describe, run)),
            )
            for each, run in runs
        ]
        try:
            deleted, lost, staying = await self._group.run(scripts.HAND_BACK, items)
        except BaseException:
            self.has_unheld = True  # If it was carried out, a renewal will withdraw them.
            raise
        self.report_deleted(deleted)
        self.made_due, self.has_unheld = True, self.has_unheld or bool(lost)
        gone = [entry_id for _, run in runs if run[0] not in staying for entry_id in run]
        for entry_id in gone:
            leaving[entry_id].withdraw()
        self._drop(gone)

    def _withdraw(self, ids: list[bytes], *, cancel: bool = False) -> None:
        for entry_id in ids:
            self.has_unheld = True
            self.held[entry_id].withdraw(cancel=cancel)
        self._drop(ids)

    def _drop(self, ids: Collection[bytes]) -> None:
        held, lanes = self.held, self.lanes
        for entry_id in ids:
            held.pop(entry_id, None)
        if lanes:
            for entry_id in ids:
                lanes.pop(entry_id, b"")
            if self._with_failure:
                self._with_failure.difference_update(ids)

    def _trusted_from(self, renewed_at: float) -> float:
        return renewed_at + self.seconds * _TRUSTED_SHARE


def _failure_of(each: HandBack) -> str:
    if (error := each.last_error) is not None:
        return f"{each.attempt} {'hopeless' if error.hopeless else 'error'} {error}"
    return f"{each.attempt} none " if each.due else ""
