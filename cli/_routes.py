"""Where `poison requeue` sends an entry's message.

An entry names the topic that its handler subscribed to. For a schedule that is a cron expression,
and for a bot a kind of update, and the message is stored elsewhere: docs/time.md and
docs/telegram.md give those topics' names.
"""

from contextlib import suppress
from datetime import UTC, datetime

from headrace import Message, Reject
from headrace.backend import ListsTopics, derived_uuid
from headrace.cli._broker import able_to
from headrace.cli._poison_topic import Entry
from headrace.pubsub import PubSub

_ELSEWHERE = "if the handler reads from another broker, name that with --to"


class _ObstacleError(Exception):
    """Why an entry stays where it is."""


class Routes:
    """Holds back an entry whose message would reach nobody, or more than those who failed it.

    Attributes:
        refused: How many entries were held back, by reason.
    """

    def __init__(self, source: PubSub, broadcast: bool) -> None:
        self.refused: dict[str, int] = {}
        self._source = source
        self._broadcast = broadcast
        self._groups: dict[tuple[str, str], bool] = {}
        self._listed: dict[str, list[str]] | None = None

    async def find(self, entry: Entry) -> tuple[str, Message] | None:
        """The topic, and what to publish there; or None if the entry is held back."""
        topic, group, message = entry.fact("topic"), entry.fact("group"), entry.for_requeue()
        try:
            if topic is None:
                raise _ObstacleError("no topic_poisoned in the metadata says where to send it")
            match entry.fact("subscriber"):
                case "Cron":
                    topic, message.key = await self._schedule_of(message), "tick"
                case "TelegramSubscriber" | "TelegramWebhook":
                    topic, group = await self._spool_of(message), group and f"{topic}:{group}"
            await self._check(topic, group)
        except _ObstacleError as obstacle:
            self.refused[str(obstacle)] = self.refused.get(str(obstacle), 0) + 1
            return None
        return topic, message

    async def _schedule_of(self, tick: Message) -> str:
        with suppress(Reject):
            time = tick.json(datetime).astimezone(UTC).isoformat()
            for topic in await self._topics():
                if tick.uuid == derived_uuid(f"{topic}\0{time}"):
                    return topic
        raise _ObstacleError(f"the tick's schedule is not stored here; {_ELSEWHERE}")

    async def _spool_of(self, update: Message) -> str:
        topic = f"headrace.telegram.v1:{update.uuid.partition(':')[0]}"
        if topic not in await self._topics():
            raise _ObstacleError(
                "Telegram cannot send an update again, and the bot has no spool here; "
                "if it has one elsewhere, name that with --to"
            )
        return topic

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
            self._listed = await able_to("list its topics", ListsTopics, self._source).topics()
        return self._listed
