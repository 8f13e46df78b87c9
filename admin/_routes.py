"""Where a requeue sends an entry's message.

An entry names the topic that its handler subscribed to. For a schedule that is a cron expression,
and for a bot a kind of update. Such a topic is not stored, and the message's uuid tells which
stored topic it came from.
"""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from headrace import Message, Reject
from headrace.admin._broker import topics_of
from headrace.admin._entries import Entry
from headrace.backend import derived_uuid
from headrace.lowlevel import REQUEUED_FOR

_ELSEWHERE = "if the handler reads from another broker, or a bot has no spool here, see --to"


def spooled(topic: str, group: str) -> str:
    """The name that a spool stores for the group of a handler of that kind of update."""
    return f"{topic}:{group}"


class _ObstacleError(Exception):
    """Why an entry stays where it is."""


class Routes:
    """Holds back an entry whose message would reach nobody, or more than those who failed it.

    Attributes:
        refused: How many entries were held back, by reason.
    """

    def __init__(self, source: Any, broadcast: bool) -> None:
        self.refused = Counter[str]()
        self._source = source
        self._broadcast = broadcast
        self._groups: dict[tuple[str, str], bool] = {}
        self._listed: dict[str, list[str]] | None = None

    async def find(self, entry: Entry) -> tuple[str, Message] | None:
        """The topic, and what to publish there; or None if the entry is held back."""
        topic, group, message = entry.fact("topic"), entry.fact("group"), entry.original()
        if group:
            message.metadata[REQUEUED_FOR] = group
        try:
            if topic is None:
                raise _ObstacleError("no topic_poisoned in the metadata says where to send it")
            if schedule := await self._schedule_of(message):
                topic, message.key = schedule, "tick"
            elif spool := await self._spool_of(message, topic):
                topic, group = spool, group and spooled(topic, group)
            await self._check(topic, group)
        except _ObstacleError as obstacle:
            self.refused[str(obstacle)] += 1
            return None
        return topic, message

    async def _schedule_of(self, tick: Message) -> str | None:
        with suppress(Reject, OverflowError):
            time = tick.json(datetime).astimezone(UTC).isoformat()
            for topic in await self._topics():
                if tick.uuid == derived_uuid(f"{topic}\0{time}"):
                    return topic
        return None

    async def _spool_of(self, update: Message, kind: str) -> str | None:
        bot, colon, _ = update.uuid.partition(":")
        if not colon or kind in (topics := await self._topics()):
            return None
        return spool if (spool := f"headrace.telegram.v1:{bot}") in topics else None

    async def _check(self, topic: str, group: str | None) -> None:
        if group is not None:
            if (topic, group) not in self._groups:
                self._groups[topic, group] = await self._source.backlog(topic, group) is not None
            if not self._groups[topic, group]:
                raise _ObstacleError(f"{topic!r} has no group {group!r} here; {_ELSEWHERE}")
        elif not self._broadcast:
            raise _ObstacleError(
                f"no group is named, so all that read {topic!r} would get it; see --broadcast"
            )
        elif topic not in await self._topics():
            raise _ObstacleError(f"there is no topic {topic!r} here; {_ELSEWHERE}")

    async def _topics(self) -> dict[str, list[str]]:
        if self._listed is None:
            self._listed = await topics_of(self._source)
        return self._listed
