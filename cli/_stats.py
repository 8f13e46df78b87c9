"""`headrace stats`: how far behind each group is, and how fast it moves."""

import sys
import time
from dataclasses import asdict
from functools import partial

import anyio
import click

from headrace import HeadraceError
from headrace.admin import Admin, GroupStats
from headrace.admin.text import NOTHING, duration
from headrace.cli import _flags
from headrace.cli._broker import despite_outages, with_admin
from headrace.cli._console import print_table, table_of
from headrace.cli._text import print_json

_INTERVAL = 1.0


@click.command()
@_flags.url
@click.argument("topics", metavar="[TOPIC]...", nargs=-1)
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@_flags.as_json
@with_admin
async def stats(admin: Admin, topics: _flags.Names, watch: bool, as_json: bool) -> None:
    """Show each group's backlog and rate.

    It takes a second, over which the rates are measured.
    """
    read = partial(admin.stats, topics)
    if (missing := set(topics) - {row.topic for row in await read()}) and not watch:
        raise HeadraceError(f"there is no topic {min(missing)!r}")

    async def next_rows() -> list[GroupStats]:
        await anyio.sleep(_INTERVAL)
        return await (despite_outages(read) if watch else read())

    if watch and sys.stdout.isatty() and not as_json:
        from rich.live import Live

        with Live(auto_refresh=False) as screen:
            while True:
                screen.update(table_of(*_cells(await next_rows())), refresh=True)
    while True:
        rows, now = await next_rows(), time.time()
        if as_json:
            for row in rows:
                print_json({"time": now} | asdict(row))
        else:
            print_table(*_cells(rows))
        sys.stdout.flush()
        if not watch:
            return


def _cells(rows: list[GroupStats]) -> tuple[list[str], list[list[str]]]:
    def number(value: float | None) -> str:
        return NOTHING if value is None else f"{value:,.0f}"

    any_delayed = any(row.delayed for row in rows)
    any_aside = any(row.set_aside for row in rows)
    titles = ["Topic", "Group", ">Waiting", ">Pending", ">Oldest", ">In/s", ">Acked/s"]
    return titles + [">Set aside"] * any_aside + [">Delayed"] * any_delayed, [
        [
            *(row.topic, row.group or NOTHING),
            *(number(row.waiting), number(row.pending), duration(row.oldest_age)),
            *(number(row.publish_rate), number(row.ack_rate)),
            *[number(row.set_aside)] * any_aside,
            *[number(row.delayed)] * any_delayed,
        ]
        for row in rows
    ]
