"""Where a spool's new group starts, so that renaming a handler neither skips nor repeats updates.

A new group may replace any group that reads its kind and that this process does not read. It starts
as a copy of that one. If there are several and the choice matters, the start is refused.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import anyio

from headrace import BrokerError
from headrace.backend import Backlog, Change, CopiesGroups, Start, Store
from headrace.lowlevel import Log, background
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._updates import EVERY_KIND

DAY = 86400.0

_REPLACED = "replaced:"
_PATIENCE = 3.0  # for the router's other handlers to subscribe, and for live groups to catch up
_INTERVAL = 0.1


class Groups:
    """The groups of one spool, each named `<kind>:<group>`."""

    def __init__(self, bus: PubSub, records: Store, topic: str) -> None:
        self._bus = bus
        self._copier = bus if isinstance(bus, CopiesGroups) else None
        self._records = records
        self._topic = topic
        self._read_here: list[str] = []

    @asynccontextmanager
    async def joining(
        self, group: str | None, start: Start | None, begun: anyio.Event, log: Log
    ) -> AsyncIterator[None]:
        """Subscribe inside the block. `begun` is set when the other handlers have subscribed."""
        if group is None:
            yield
            return
        self._read_here.append(group)
        try:
            await self._records.write_records(self._topic, Change(delete=[_REPLACED + group]))
            source = None if start else await self._copy_if_new(group, log)
            async with background(lambda: self._note_replaced(source, group, begun)):
                yield
        finally:
            self._read_here.remove(group)

    async def backlogs(self) -> dict[str, Backlog]:
        """By group. Empty if the bus cannot list its groups."""
        groups = await self._copier.groups(self._topic) if self._copier else []
        return {g: found for g in groups if (found := await self._bus.backlog(self._topic, g))}

    async def _copy_if_new(self, group: str, log: Log) -> str | None:
        deadline = monotonic() + _PATIENCE
        while self._copier and group not in await self._copier.groups(self._topic):
            if not (backlogs := await self._candidates(group)):
                break
            if source := _source_among(backlogs, self._read_here):
                await self._copier.copy_group(self._topic, source, group)
                log.info("a new group starts where another is", group=group, other=source)
                return source
            if monotonic() > deadline:
                others = ", ".join(repr(g) for g in backlogs if g not in self._read_here)
                raise BrokerError(
                    f"the new group {group!r} cannot tell whether to take over the unfinished "
                    f"updates of {others} in {self._topic!r}. If its handler was renamed, give it "
                    "group=<the old name, after the colon>. If it is new, give it start='latest'. "
                    "Remove a group that nobody reads with the spool's delete_group",
                    permanent=True,
                )
            await anyio.sleep(_INTERVAL)
        return None

    async def _candidates(self, group: str) -> dict[str, Backlog]:
        """The groups in use that read its kind, or failing that, the one that is furthest on."""
        marks = (await self._records.read_records(self._topic, prefix=_REPLACED)).values
        every = await self.backlogs()
        in_use = {other: each for other, each in every.items() if _REPLACED + other not in marks}
        alike = {other: each for other, each in in_use.items() if _overlap(other, group)}
        return alike or dict(sorted(every.items(), key=lambda item: _left(item[1]))[:1])

    async def _note_replaced(self, source: str | None, group: str, begun: anyio.Event) -> None:
        """Keep a renamed handler's old group out of later choices, until it is read again."""
        await begun.wait()
        if source and source not in self._read_here and _router_of(source) == _router_of(group):
            with suppress(BrokerError):  # Without the record, a later rename is refused.
                mark = Change(put={_REPLACED + source: b""})
                await self._records.write_records(self._topic, mark)


def _source_among(backlogs: dict[str, Backlog], read_here: list[str]) -> str | None:
    absent = [group for group in backlogs if group not in read_here]
    if not any(_left(backlogs[group]) for group in absent):
        return min(absent or backlogs, key=lambda group: _left(backlogs[group]))
    only = backlogs[absent[0]]
    is_forgotten = only.waiting > only.set_aside and (only.oldest_age or 0) > DAY
    return absent[0] if len(absent) == 1 and not is_forgotten else None


def _left(backlog: Backlog) -> int:
    return backlog.waiting + backlog.pending


def _overlap(one: str, other: str) -> bool:
    kinds = {one.partition(":")[0], other.partition(":")[0]}
    return len(kinds) == 1 or EVERY_KIND in kinds


def _router_of(group: str) -> str:
    return group.partition(":")[2].rpartition(".")[0]
