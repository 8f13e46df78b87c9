"""`headrace stats`: how far behind each group is, and how fast it moves."""

import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial

import anyio
from rich.live import Live
from rich.table import Column, Table

from headrace import HeadraceError
from headrace.backend import Backlog, DelaysMessages, ListsTopics, ReportsBacklog
from headrace.cli._broker import able_to, connected, despite_outages
from headrace.cli._console import output, table_of
from headrace.cli._text import NOTHING, duration, print_json
from headrace.pubsub import PubSub

_INTERVAL = 1.0


@dataclass(frozen=True, slots=True)
class _Reading:
    """One topic's counters at one moment."""

    written: int
    delayed: int | None
    backlogs: dict[str, Backlog]
    at: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _Row:
    """A group, or a topic that has none. The names are those that `--json` prints."""

    topic: str
    group: str | None = None
    waiting: int | None = None
    pending: int | None = None
    oldest_age: float | None = None
    publish_rate: float | None = None
    ack_rate: float | None = None
    delayed: int | None = None
    set_aside: int | None = None


async def stats(url: str, topics: Collection[str], watch: bool, as_json: bool) -> None:
    """Print a row for each group of `topics`, or of all. With `watch`, again every second."""
    knows_pending = not url.startswith("kafka://")  # There, only a member knows what it holds.
    console = output()
    async with connected(url) as bus:
        read = partial(_read, bus, topics)
        readings = await read()
        if not watch and (missing := set(topics) - readings.keys()):
            raise HeadraceError(f"there is no topic {min(missing)!r}")

        async def next_rows() -> list[_Row]:
            nonlocal readings
            await anyio.sleep(_INTERVAL)
            earlier, readings = readings, await (despite_outages(read) if watch else read())
            return [
                row
                for topic, now in readings.items()
                for row in _rows(topic, earlier.get(topic), now, knows_pending)
            ]

        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as screen:
                while True:
                    screen.update(_table(await next_rows()), refresh=True)
        while True:
            rows, now = await next_rows(), time.time()
            if as_json:
                for row in rows:
                    print_json({"time": now} | asdict(row))
            else:
                console.print(_table(rows))
            sys.stdout.flush()
            if not watch:
                return


async def _read(bus: PubSub, topics: Collection[str]) -> dict[str, _Reading]:
    readings, lister = {}, able_to("list its topics", ListsTopics, bus)
    able_to("report backlogs", ReportsBacklog, bus)
    for topic, groups in (await lister.topics()).items():
        if topic in topics or not topics:
            backlogs = {g: backlog for g in groups if (backlog := await bus.backlog(topic, g))}
            delayed = await bus.count_delayed(topic) if isinstance(bus, DelaysMessages) else None
            readings[topic] = _Reading(await lister.written(topic), delayed, backlogs)
    return readings


def _rows(topic: str, then: _Reading | None, now: _Reading, knows_pending: bool) -> Iterator[_Row]:
    def rate(since: _Reading, growth: int = 0) -> float:
        """A second's worth of what was published, less what stayed behind."""
        return round(max(now.written - since.written - growth, 0) / (now.at - since.at), 1)

    publish_rate = None if then is None else rate(then)
    if not now.backlogs:
        yield _Row(topic, publish_rate=publish_rate, delayed=now.delayed)
    for group, backlog in now.backlogs.items():
        pending = backlog.pending if knows_pending else None
        row = _Row(topic, group, backlog.waiting, pending, backlog.oldest_age, publish_rate)
        row.delayed, row.set_aside = now.delayed, backlog.set_aside
        if then is not None and (before := then.backlogs.get(group)):
            growth = backlog.waiting + backlog.pending - before.waiting - before.pending
            row.ack_rate = rate(then, growth)
        yield row


def _table(rows: list[_Row]) -> Table:
    def number(value: float | None) -> str:
        return NOTHING if value is None else f"{value:,.0f}"

    any_delayed = any(row.delayed for row in rows)
    any_aside = any(row.set_aside for row in rows)
    names = [Column(title, overflow="fold") for title in ("Topic", "Group")]
    titles = ["Waiting", "Pending", "Oldest", "In/s", "Acked/s"]
    titles += ["Set aside"] * any_aside + ["Delayed"] * any_delayed
    figures = [Column(title, justify="right", no_wrap=True) for title in titles]
    cells = (
        (
            *(row.topic, row.group or NOTHING),
            *(number(row.waiting), number(row.pending), duration(row.oldest_age)),
            *(number(row.publish_rate), number(row.ack_rate)),
            *[number(row.set_aside)] * any_aside,
            *[number(row.delayed)] * any_delayed,
        )
        for row in rows
    )
    return table_of([*names, *figures], cells)
