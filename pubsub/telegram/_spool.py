"""A bot's updates in a bus: storing each once, and the groups that read them.

All kinds share one topic, so that a handler for all of them gets a chat's updates in order. A
handler for one kind acks the others unseen. Its group is stored under the kind's name too, or two
handlers with the same `group` would ack each other's updates.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from headrace import ArgumentError, ArgumentTypeError, BrokerError, Message
from headrace.backend import Backlog, KeepsSpools, Merger, Start, TrimsTopics
from headrace.lowlevel import Log, background, check_backend
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._offset import WINDOW
from headrace.pubsub.telegram._spool_reader import Intake, SpoolReader
from headrace.pubsub.telegram._updates import EVERY_KIND, Update, check_kind

_DAY = 86400.0
_REMEMBER = _DAY + 3600  # Telegram keeps an update for a day, and reuses ids only after a week.
_KEEP_HANDLED = 3600.0
_TIDY_INTERVAL = 60.0
_WARNING_INTERVAL = 3600.0


def check_no_giving_up(give_up_after: object, on_give_up: object) -> None:
    """Refuse the options that mean nothing with a spool."""
    if give_up_after not in (..., None) or on_give_up is not None:
        raise ArgumentError(
            "with a spool no update is given up on: drop give_up_after and on_give_up, and add a "
            "PoisonQueue for the updates that keep failing"
        )


class Spool:
    """One bot's topic.

    Attributes:
        kinds: The topic of each subscription that this process has made. They stay when their
            handlers stop, since Telegram would drop what a last poll no longer asked for.
    """

    def __init__(self, bus: PubSub, bot_id: int) -> None:
        check_backend("spool", bus, "subscribe")
        if not isinstance(bus, KeepsSpools):
            raise ArgumentTypeError(
                f"{type(bus).__name__} cannot be a spool, since it cannot store an update only "
                "once: use SQLite, Redis or Postgres, and from there copy updates with by_kind"
            )
        self.bus: PubSub = bus
        self.spools: KeepsSpools = bus
        self.topic = f"headrace.telegram.v1:{bot_id}"
        self.intake = Intake()
        self.kinds: set[str] = set()
        self._readers = 0
        self._bot_id = bot_id
        self._tidy_at = self._warn_at = 0.0
        self._merger = Merger(self._store_batch, share=lambda _: 1 / WINDOW)

    async def store(self, updates: Sequence[Update]) -> None:
        """Add those that have not been stored before, in order."""
        bot = self._bot_id
        messages = [Message(u.payload, uuid=f"{bot}:{u.id}", key=u.key) for u in updates]
        await self.spools.publish_once(self.topic, *messages, remember=_REMEMBER)

    async def store_with_others(self, update: Update) -> None:
        """As `store`, in a round trip that concurrent calls share."""
        await self._merger.call(self.topic, update)

    @asynccontextmanager
    async def reading(
        self, kind: str, group: str | None, start: Start | None
    ) -> AsyncIterator[SpoolReader]:
        """A subscription to one kind of update, or to all."""
        log = Log(bot=self._bot_id)
        check_kind(kind, log)
        stored = None if group is None else f"{kind}:{group}"
        if stored is not None and start is None:
            await self._start_with_the_others(kind, stored, log)
        async with self.bus.subscribe(self.topic, group=stored, start=start) as subscription:
            reader = SpoolReader(subscription, self.topic, kind, self.intake, log)
            self.kinds.add(kind)
            self._readers += 1
            try:
                async with background(reader.keep_skipping, lambda: self._keep_tidy(log)):
                    yield reader
            finally:
                self._readers -= 1
                if not self._readers:
                    self.intake = Intake()

    async def backlog(self, kind: str, group: str) -> Backlog | None:
        """It includes the updates of other kinds that the group has yet to pass over."""
        return await self.bus.backlog(self.topic, f"{kind}:{group}")

    async def _store_batch(self, _topic: str, updates: list[Update]) -> list[None]:
        await self.store(updates)
        return [None] * len(updates)

    async def _start_with_the_others(self, kind: str, group: str, log: Log) -> None:
        """If the group is new, copy the one that it most likely replaces."""
        if group in await self.spools.groups(self.topic):
            return
        backlogs = await self._backlogs()
        left = {other: each.waiting + each.pending for other, each in backlogs.items()}

        def distance(other: str) -> tuple[bool, bool, bool]:
            its_kind = other.partition(":")[0]
            takes_kind = its_kind in (kind, EVERY_KIND)
            return _is_left_behind(backlogs[other]), not takes_kind, its_kind != kind

        nearest = min(map(distance, backlogs), default=None)
        if not (likely := [other for other in backlogs if distance(other) == nearest]):
            return
        source = min(likely, key=left.__getitem__)
        await self.spools.copy_group(self.topic, source, group)
        log.info("a new group starts where another is", group=group, other=source)
        if behind := [other for other in likely if left[other] > left[source]]:
            log.warning(
                "a new group skips updates that other groups have yet to finish",
                group=group,
                others=behind,
                hint="if it replaces one, give its handler group=<the name after the colon>",
            )

    async def _backlogs(self) -> dict[str, Backlog]:
        groups = await self.spools.groups(self.topic)
        return {g: found for g in groups if (found := await self.bus.backlog(self.topic, g))}

    async def _keep_tidy(self, log: Log) -> None:
        await self.intake.begun.wait()  # Until then, some groups may have yet to be made.
        while True:
            if monotonic() >= self._tidy_at:  # Each subscription runs this, and one is enough.
                self._tidy_at = monotonic() + _TIDY_INTERVAL
                try:
                    await self._tidy(log)
                except BrokerError as error:
                    log.warning("could not trim the spool", error=str(error))
            await anyio.sleep(_TIDY_INTERVAL)

    async def _tidy(self, log: Log) -> None:
        if isinstance(self.bus, TrimsTopics):
            await self.bus.trim(self.topic, _KEEP_HANDLED)
        if monotonic() < self._warn_at:
            return
        self._warn_at = monotonic() + _WARNING_INTERVAL
        for group, backlog in (await self._backlogs()).items():
            if (backlog.oldest_age or 0) > _DAY:
                log.warning(
                    "the spool cannot be trimmed: a group has left an update for over a day",
                    spool=self.topic,
                    group=group,
                    hint="if its handler is gone, call delete_group; if not, add a PoisonQueue",
                )


def _is_left_behind(backlog: Backlog) -> bool:
    """Whether nobody reads for the group any more, as far as can be told."""
    return backlog.waiting > backlog.set_aside and (backlog.oldest_age or 0) > _DAY
