"""A bot's updates in a bus: storing each once, reading them by kind, and trimming them.

All kinds share one topic, so that a handler for all of them gets a chat's updates in order. A
handler for one kind acks the others unseen. Its group is stored under the kind's name too, or two
handlers with the same `group` would ack each other's updates.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from headrace import ArgumentTypeError, BrokerError, Message
from headrace.backend import Backlog, Change, ReportsBacklog, Share, Start, Store, TrimsTopics
from headrace.lowlevel import Log, background, check_backend
from headrace.pubsub._schemes import PubSub, from_url
from headrace.pubsub.telegram._groups import DAY, Groups
from headrace.pubsub.telegram._spool_reader import Intake, SpoolReader
from headrace.pubsub.telegram._updates import Update, check_kind

_REMEMBER = DAY + 3600  # Telegram keeps an update for a day, and reuses ids only after a week.
_KEEP_HANDLED = 3600.0
_TIDY_INTERVAL = 60.0
_WARNING_INTERVAL = 3600.0


def topic_of(bot_id: int | str) -> str:
    """The topic of a bot's updates, and the space of its records."""
    return f"headrace.telegram.v1:{bot_id}"


class Spool:
    """One bot's topic.

    Attributes:
        kinds: The topic of each subscription that this process has made. They stay when their
            handlers stop, since Telegram would drop what a last poll no longer asked for.
    """

    def __init__(self, bus: PubSub | str | None, bot_id: int) -> None:
        if bus is None:
            raise ArgumentTypeError(
                'a bot needs a spool to keep its updates in: add spool="sqlite:///bot.db", or a '
                'Redis or Postgres URL. With spool="memory://", a restart loses unfinished updates'
            )
        self.bus = from_url(bus) if isinstance(bus, str) else bus
        check_backend("spool", self.bus, "subscribe")
        if not isinstance(self.bus, Store):
            raise ArgumentTypeError(
                f"{type(self.bus).__name__} cannot be a spool, since it has no Store: use SQLite, "
                "Redis or Postgres, and from there copy updates with by_kind"
            )
        self.records: Store = self.bus
        self.bot_id = bot_id
        self.topic = topic_of(bot_id)
        self.intake = Intake()
        self.kinds: set[str] = set()
        self._share = Share(self.bus)
        self._groups = Groups(self.bus, self.records, self.topic)
        self.closed = False
        self._readers = 0
        self._tidy_at = self._warn_at = 0.0

    async def add(self, updates: Sequence[Update]) -> None:
        """Store those that have not been stored before, in order."""
        new = {f"{self.bot_id}:{update.id}": update for update in updates}
        while new and not await self.write(_addition_of(new)):
            for uuid in (await self.records.read_records(self.topic, list(new))).values:
                del new[uuid]

    async def write(self, change: Change) -> bool:
        """Change the bot's records."""
        return await self.records.write_records(self.topic, change)

    @asynccontextmanager
    async def reading(
        self, kind: str, group: str | None, start: Start | None
    ) -> AsyncIterator[SpoolReader]:
        """A subscription to one kind of update, or to all."""
        if self.closed:
            raise BrokerError("this Telegram backend is closed: make a new one", permanent=True)
        log = Log(bot=self.bot_id)
        check_kind(kind, log)
        stored = None if group is None else f"{kind}:{group}"
        async with (
            self._groups.joining(stored, start, self.intake.begun, log),
            self.bus.subscribe(self.topic, group=stored, start=start) as subscription,
        ):
            reader = SpoolReader(subscription, kind, self.intake, log)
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
        can_tell = isinstance(self.bus, ReportsBacklog)
        return await self.bus.backlog(self.topic, f"{kind}:{group}") if can_tell else None

    async def aclose(self) -> None:
        """End the subscriptions, and close the bus unless others use it."""
        if not self.closed:
            self.closed = True
            self.intake.end()
            await self._share.aclose()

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
        for group, backlog in (await self._groups.backlogs()).items():
            if (backlog.oldest_age or 0) > DAY:
                log.warning(
                    "the spool cannot be trimmed: a group has left an update for over a day",
                    spool=self.topic,
                    group=group,
                    hint="if its handler is gone, call delete_group; if not, add a PoisonQueue",
                )


def _addition_of(updates: dict[str, Update]) -> Change:
    """Publishes the updates unless one of their uuids is remembered, and remembers those."""
    records = dict.fromkeys(updates, b"")
    for update in updates.values():
        if update.album is not None:
            records[f"album:{update.album}:{update.id}"] = update.payload
        if update.stops:
            records[f"stop:{update.speaker}"] = b"%d" % update.id
    messages = [Message(each.payload, uuid=uuid, key=each.key) for uuid, each in updates.items()]
    return Change(expect=dict.fromkeys(updates), put=records, ttl=_REMEMBER, publish=messages)
