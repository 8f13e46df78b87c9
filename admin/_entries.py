"""A poison topic's entries, and ways to choose among them."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from headrace import Message
from headrace.lowlevel import printable

_FACTS = "topic handler subscriber reason group attempts traceback position published_at"
_POISON_METADATA = frozenset(f"{name}_poisoned" for name in _FACTS.split())
_NUMBER = re.compile(r"\b(?:[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{16,})\b|(?<![A-Za-z0-9])[0-9]+")
_LONGEST_KIND = 200


@dataclass(frozen=True, slots=True)
class Entry:
    """One poisoning. Its id is its position: a message may fail in two groups, or twice in one."""

    message: Message
    id: str

    @property
    def kind(self) -> str:
        """Its reason, with `#` for each number and id, so that like failures have the same."""
        return _NUMBER.sub("#", printable(self.fact("reason") or "No reason given")[:_LONGEST_KIND])

    @property
    def first_published_at(self) -> float | None:
        """When the message was published to its own topic, in epoch seconds."""
        with suppress(ValueError):
            return float(self.fact("published_at") or "")
        return None

    def fact(self, name: str) -> str | None:
        """What was recorded as its topic, handler, group, reason, attempts, traceback and so on."""
        return self.message.metadata.get(f"{name}_poisoned") or None

    def original(self) -> Message:
        """The message as it was before it failed."""
        message = self.message.copy()
        message.metadata = {n: v for n, v in message.metadata.items() if n not in _POISON_METADATA}
        message.published_at = self.message.published_at
        return message


@dataclass(frozen=True, slots=True)
class Choice:
    """The unresolved entries that meet every condition given.

    Attributes:
        names: Ids of entries, or uuids of messages. Each must match one.
        handler: The handler that failed them.
        reason: A part of their reason.
        kind: Their `Entry.kind`.
        since: They were poisoned then or later.
        until: They were poisoned before then.
    """

    names: Collection[str] = ()
    handler: str | None = None
    reason: str | None = None
    kind: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def is_chosen(entry: Entry, choice: Choice) -> bool:
    """Whether the entry meets the conditions, other than those on its time."""
    return (
        (not choice.names or entry.id in choice.names or entry.message.uuid in choice.names)
        and choice.handler in (None, entry.fact("handler"))
        and (choice.reason is None or choice.reason in (entry.fact("reason") or ""))
        and (choice.kind is None or choice.kind == entry.kind)
    )
