"""`headrace tail`: watching a topic, or searching what it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import anyio
import click

from headrace import HeadraceError, Message
from headrace.admin import Admin
from headrace.admin.text import NOTHING, local_time
from headrace.backend import ReadsHistory, Start, decode_text
from headrace.cli import _flags
from headrace.cli._broker import connected, despite_outages
from headrace.cli._exit import note
from headrace.cli._text import fields_of, json_line, payload_of
from headrace.lowlevel import escaped

_BATCH = 200


@click.command()
@_flags.url_and_topic
@click.option("--from-start", is_flag=True, help="Begin with the oldest message, not the next.")
@click.option("--since", metavar="TIME", type=_flags.past_moment, help="Begin at this time.")
@click.option(
    "--until", metavar="TIME", type=_flags.moment, help="End before it. Implies --no-follow."
)
@click.option("--key", metavar="KEY", help="Only messages with this key.")
@click.option("--uuid", metavar="UUID", help="Only messages with this uuid.")
@click.option("--no-follow", is_flag=True, help="Print what the topic holds now, and exit.")
@click.option("--count", metavar="N", type=click.IntRange(min=1), help="Stop after N messages.")
@_flags.codec
@_flags.as_json
def tail(url: str, codec: str | None, **wanted: Any) -> None:
    """Follow or search a topic, without disturbing any group.

    Each line has a message's time, position, uuid, key and payload. --json adds its metadata.
    A TIME is ISO 8601, or how long ago: 90s, 30m, 2h or 7d.
    """
    query = _Tail(**wanted)
    if query.from_start and query.since:
        raise click.UsageError("Give --from-start or --since, not both")
    if query.since and query.until and query.since >= query.until:
        raise click.UsageError("--since must be earlier than --until, as in --since 2h --until 1h")
    anyio.run(query.run, url, codec)


@dataclass(kw_only=True)
class _Tail:
    """The flags. `count` goes down as messages are printed."""

    topic: str
    from_start: bool
    since: datetime | None
    until: datetime | None
    key: str | None
    uuid: str | None
    no_follow: bool
    count: int | None
    as_json: bool

    async def run(self, url: str, codec: str | None) -> None:
        async with connected(url, codec=codec) as admin:
            await (self._search if self.no_follow or self.until else self._follow)(admin)

    async def _search(self, admin: Admin) -> None:
        is_empty = True
        async with admin.history(self.topic, since=self.since, until=self.until) as batches:
            async for batch in batches:
                is_empty = is_empty and not batch
                if not await self._show(admin, batch):
                    return
        if is_empty and await admin.lacks_topic(self.topic):
            raise HeadraceError(f"there is no topic {self.topic!r}")

    async def _follow(self, admin: Admin) -> None:
        start: Start = "earliest" if self.from_start else "latest"
        async with admin.follow(self.topic, self.since or start) as subscription:
            note(f"Following {self.topic}. Ctrl-C stops.")
            fetch = partial(subscription.fetch, _BATCH)
            while await self._show(admin, await despite_outages(fetch)):
                pass

    async def _show(self, admin: Admin, batch: Sequence[Message]) -> bool:
        """Print what is wanted of a batch, and return whether to go on."""
        if self.key is not None or self.uuid is not None:
            batch = [m for m in batch if self.key in (None, m.key) and self.uuid in (None, m.uuid)]
        reader, lines = admin.bus if isinstance(admin.bus, ReadsHistory) else None, []
        for message in batch[: self.count]:
            position = None if reader is None else reader.position_of(message)
            if self.as_json:
                fields = await fields_of(admin, message, self.topic)
                lines.append(json_line({"position": position} | fields))
                continue
            payload = decode_text(message.payload)
            if admin.codec is not None:
                payload = await payload_of(admin, message, self.topic)
            line = (
                f"{local_time(message.published_at)}  {position or NOTHING}  {message.uuid}  "
                f"{message.key or NOTHING}  {payload}"
            )
            lines.append(line if line.isprintable() else escaped(line))
        if lines:
            print("\n".join(lines), flush=True)
        if self.count is not None:
            self.count -= len(lines)
        return self.count != 0
