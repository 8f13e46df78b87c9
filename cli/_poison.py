"""`headrace poison`: looking at failed messages, and deciding what becomes of them."""

from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import groupby

from rich.table import Column

from headrace import HeadraceError
from headrace.backend import ListsTopics
from headrace.cli._broker import connected
from headrace.cli._console import output, progress_bar, table_of
from headrace.cli._exit import Status, note
from headrace.cli._poison_topic import Action, Entry, PoisonTopic
from headrace.cli._routes import Routes
from headrace.cli._text import (
    NOTHING,
    counted,
    fields_of,
    local_time,
    print_json,
    printable,
    shortened,
)
from headrace.pubsub import PubSub

_MOST_ROWS = 100
_FACTS = ("topic", "handler", "group", "attempts", "reason")


@dataclass(frozen=True, slots=True)
class Choice:
    """Which entries a command is about.

    Attributes:
        names: Ids of entries or uuids of messages. With none, every entry is meant.
    """

    topic: str
    names: Collection[str] = ()
    handler: str | None = None

    async def among(self, poison: PoisonTopic) -> AsyncIterator[list[Entry]]:
        """The chosen entries, in batches. If a name matches nothing, it raises before the first."""
        named = []
        async for batch in poison.unresolved():
            entries = [e for e in batch if self.handler in (None, e.fact("handler"))]
            if self.names:
                named += [e for e in entries if e.id in self.names or e.message.uuid in self.names]
            elif entries:
                yield entries
        found = {name for entry in named for name in (entry.id, entry.message.uuid)}
        if missing := set(self.names) - found:
            raise HeadraceError(f"{self.topic!r} has no unresolved entry {min(missing)!r}")
        if named:
            yield named


async def list_entries(url: str, choice: Choice, as_json: bool) -> None:
    """Print a row for each entry. A table has only the first hundred."""
    rows: list[list[str]] = []
    total = 0
    async with connected(url) as bus:
        async for entries in choice.among(PoisonTopic(bus, choice.topic)):
            total += len(entries)
            if as_json:
                for entry in entries:
                    print_json(_fields_of(entry))
            else:
                rows += map(_row_for, entries[: _MOST_ROWS - len(rows)])
        if not total:
            await _note_if_absent(bus, choice.topic)
    if as_json:
        return
    if rows:
        whole = [Column(title, no_wrap=True) for title in ("Id", "Poisoned")]
        folded = [Column(title, overflow="fold") for title in ("Handler", "Reason")]
        output().print(table_of([*whole, *folded], rows))
    rest = f"; these are the first {len(rows)}, and --json lists all" if total > len(rows) else ""
    print(f"{counted(total, 'entry', 'entries')} unresolved{rest}.")


async def show(url: str, choice: Choice, as_json: bool) -> None:
    """Print all that is known of each entry."""
    async with connected(url) as bus:
        async for entries in choice.among(PoisonTopic(bus, choice.topic)):
            for entry in entries:
                if as_json:
                    print_json(_fields_of(entry))
                else:
                    print(_page_for(entry), end="\n\n")


async def drop(url: str, choice: Choice, as_json: bool) -> None:
    """Mark the entries as dealt with."""
    dropped = 0
    async with connected(url) as bus:
        poison = PoisonTopic(bus, choice.topic)
        async for entries in choice.among(poison):
            await poison.resolve(entries, "dropped")
            dropped += len(entries)
        if not dropped:
            await _note_if_absent(bus, choice.topic)
    _report("dropped", dropped, as_json)


async def requeue(
    url: str, choice: Choice, source_url: str | None, broadcast: bool, as_json: bool
) -> Status:
    """Publish each entry's message where it came from, and only then mark the entry."""
    requeued = 0
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(connected(url))
        source = await stack.enter_async_context(connected(source_url)) if source_url else bus
        advance = stack.enter_context(progress_bar("Requeuing", None))
        poison, routes = PoisonTopic(bus, choice.topic), Routes(source, broadcast)
        async for batch in choice.among(poison):
            routed = [(entry, *route) for entry in batch if (route := await routes.find(entry))]
            entries = [entry for entry, _, _ in routed]
            if entries and not requeued:
                await poison.prepare()
            for topic, run in groupby(routed, lambda each: each[1]):
                await source.publish(topic, *(message for _, _, message in run))
            await poison.resolve(entries, "requeued")
            requeued += len(entries)
            advance(len(entries))
        if not requeued:
            await _note_if_absent(bus, choice.topic)
    _report("requeued", requeued, as_json)
    for obstacle, count in routes.refused.items():
        note(f"headrace: left {counted(count, 'entry', 'entries')}: {obstacle}")
    return Status.FAILED if routes.refused else Status.OK


async def _note_if_absent(bus: PubSub, topic: str) -> None:
    """It is no error, since a poison topic comes to be only with its first entry."""
    if isinstance(bus, ListsTopics) and topic not in await bus.topics():
        note(f"There is no topic {topic}: nothing was ever put there, or it is misspelt.")


def _report(action: Action, count: int, as_json: bool) -> None:
    if as_json:
        print_json({action: count})
    else:
        print(f"{action.capitalize()} {counted(count, 'entry', 'entries')}.")


def _fields_of(entry: Entry) -> dict[str, object]:
    facts: dict[str, object] = {name: entry.fact(name) for name in _FACTS}
    attempts = entry.fact("attempts") or ""
    facts["attempts"] = int(attempts) if attempts.isdecimal() else None
    return {"id": entry.id} | facts | fields_of(entry.original())


def _row_for(entry: Entry) -> list[str]:
    handler, reason = entry.fact("handler") or NOTHING, entry.fact("reason") or NOTHING
    return [entry.id, local_time(entry.message.published_at), handler, shortened(reason)]


def _page_for(entry: Entry) -> str:
    message = entry.original()
    lines: list[tuple[str, str | bytes | None]] = [
        ("id", entry.id),
        ("poisoned", local_time(message.published_at)),
        *((name, entry.fact(name)) for name in _FACTS),
        ("uuid", message.uuid),
        ("key", message.key),
        *(("metadata", f"{name}={value}") for name, value in message.metadata.items()),
        ("payload", message.payload),
    ]
    return "\n".join(f"{name:10}{printable(value or NOTHING)}" for name, value in lines)
