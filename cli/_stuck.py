"""`headrace stuck`: the keys that wait for another attempt."""

from dataclasses import asdict

from rich.table import Column

from headrace import HeadraceError
from headrace.backend import ListsStuckKeys, StuckKey
from headrace.cli._broker import able_to, connected, groups_of
from headrace.cli._console import output, table_of
from headrace.cli._exit import note
from headrace.cli._text import NOTHING, duration, print_json, report, shortened


async def list_keys(url: str, topic: str, only: str | None, limit: int, as_json: bool) -> None:
    """Print a row for each stuck key of every group, or of `only`, up to `limit` a group."""
    rows: list[tuple[str, StuckKey]] = []
    async with connected(url) as bus:
        lister = able_to("list stuck keys", ListsStuckKeys, bus)
        for group in await groups_of(bus, topic, only):
            keys = await lister.stuck(topic, group, limit=limit + 1)
            rows += [(group, each) for each in keys[:limit]]
            if len(keys) > limit:
                note(f"{group} has more than the {limit:,} shown: raise --limit to see them.")
    if as_json:
        for group, each in rows:
            print_json({"group": group} | asdict(each))
    elif rows:
        names = [Column(title, overflow="fold") for title in ("Group", "Key", "Position")]
        titles = ("Age", "Attempts", "Next in", "Behind")
        figures = [Column(title, justify="right", no_wrap=True) for title in titles]
        cells = (_cells_for(*row) for row in rows)
        output().print(table_of([*names, *figures, Column("Error", overflow="fold")], cells))
    else:
        report(f"Nothing is stuck on {topic}.", as_json=False)


async def retry(url: str, topic: str, only: str | None, name: str, as_json: bool) -> None:
    """Make a key due in each group where it is stuck. If there is none, `name` is a position."""
    async with connected(url) as bus:
        lister = able_to("list stuck keys", ListsStuckKeys, bus)
        positions = dict.fromkeys(await groups_of(bus, topic, only), name)
        by_key = {
            group: each.position
            for group in positions
            for each in await lister.stuck(topic, group, key=name)
        }
        groups = [
            group
            for group, position in (by_key or positions).items()
            if await lister.retry_now(topic, group, position)
        ]
    if not groups:
        raise HeadraceError(f"{name!r} is no stuck key or position of {topic!r}")
    report(f"{name} is due now in {', '.join(groups)}.", as_json, retried=name, groups=groups)


def _cells_for(group: str, each: StuckKey) -> list[str]:
    return [
        *(group, each.key or NOTHING, each.position, duration(each.age), f"{each.attempts:,}"),
        *(duration(each.due_in) if each.due_in else "now", f"{each.behind:,}"),
        shortened(each.error or NOTHING),
    ]
