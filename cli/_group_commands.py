"""The commands for groups and their replicas: `seek`, `stuck`, `replicas`, `pause` and `resume`."""

from dataclasses import asdict
from datetime import datetime
from itertools import groupby

import click
import msgspec

from headrace import HeadraceError
from headrace.admin import Admin
from headrace.admin.text import NOTHING, counted, duration
from headrace.backend import Start, StuckKey
from headrace.cli import _flags
from headrace.cli._broker import with_admin
from headrace.cli._console import print_table
from headrace.cli._exit import note
from headrace.cli._text import print_json, report, shortened

_group = click.option("--group", metavar="GROUP", required=True, callback=_flags.name)


@click.command()
@_flags.url_and_topic
@_group
@click.option(
    "--to", metavar="earliest|latest|TIME", required=True, type=_flags.place, help="Its new place."
)
@click.option("--dry-run", is_flag=True, help="Only count what it would repeat and skip.")
@click.option("--create", is_flag=True, help="Make the group, if it is missing.")
@_flags.as_json
@with_admin
async def seek(
    admin: Admin, topic: str, group: str, to: Start | datetime, as_json: bool, **flags: bool
) -> None:
    """Move a stopped group, to repeat or skip messages.

    A TIME is ISO 8601, or how long ago: 90s, 30m, 2h or 7d.
    """
    result, dry_run = await admin.seek(topic, group, to, **flags), flags["dry_run"]
    place = to if isinstance(to, str) else _flags.with_offset(to)
    counts = f"repeat {counted(result.repeated, 'message')} and skip {result.skipped:,}"
    if dry_run:
        summary = f"Moving {group} to {place} would {counts}. Nothing was changed."
    else:
        summary = f"Moved {group} to {place}. It will {counts}."
    report(summary, as_json, topic=topic, group=group, to=place, dry_run=dry_run, **asdict(result))


@click.command()
@_flags.url
@click.argument("topic", required=False, callback=_flags.name)
@click.option("--group", metavar="GROUP", callback=_flags.name, help="Only this group.")
@click.option("--retry", metavar="KEY", help="Make this key, or this position, due now.")
@click.option("--poison", metavar="KEY", help="Poison the message that holds up this key.")
@click.option("--to", metavar="TOPIC", help="The poison topic, if not TOPIC.poison.")
@_flags.limit("The most to list for a group.")
@_flags.store
@_flags.as_json
@with_admin
async def stuck(
    admin: Admin,
    topic: str | None,
    group: str | None,
    retry: str | None,
    poison: str | None,
    to: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List the keys that wait for another attempt."""
    if retry is not None and poison is not None:
        raise click.UsageError("Give --retry or --poison, not both")
    if to is not None and poison is None:
        raise click.UsageError("--to goes with --poison")
    if (key := poison if retry is None else retry) is None:
        await _list_stuck(admin, topic, group, limit, as_json)
        return
    if topic is None:
        raise click.UsageError("Give the key's TOPIC")
    found = await admin.find_stuck(topic, key, group)
    groups = [each.group for each in found]
    if retry is not None:
        for each in found:
            await admin.retry_stuck(each)
        report(f"{key} is due now in {', '.join(groups)}.", as_json, retried=key, groups=groups)
        return
    to = to or f"{topic}.poison"
    if left := [each.group for each in found if not await admin.poison_stuck(each, to)]:
        raise HeadraceError(
            f"no replica of {', '.join(left)} has poisoned {key!r} yet; the order stands for an "
            "hour: see that the group runs, is not paused and has this store"
        )
    summary = f"{key} moves on in {', '.join(groups)}. Its message went to {to}."
    report(summary, as_json, poisoned=key, groups=groups, to=to)


async def _list_stuck(
    admin: Admin, topic: str | None, only: str | None, limit: int, as_json: bool
) -> None:
    rows = []
    for (_, group), run in groupby(
        await admin.stuck(topic, only, limit=limit + 1), lambda s: s[:2]
    ):
        rows += (found := list(run))[:limit]
        if len(found) > limit:
            note(f"{group} has more than the {limit:,} shown: raise --limit to see them.")
    if as_json:
        for each in rows:
            print_json({"topic": each.topic, "group": each.group} | asdict(each.head))
    elif rows:
        titles = "Topic,Group,Key,Position,>Age,>Attempts,>Next in,>Behind,Error".split(",")  # noqa: SIM905
        first = 0 if topic is None else 1
        cells = ([each.topic, each.group, *_cells_for(each.head)][first:] for each in rows)
        print_table(titles[first:], cells)
    else:
        report(f"Nothing is stuck on {topic or 'any topic'}.", as_json=False)


def _cells_for(head: StuckKey) -> list[str]:
    return [
        *(head.key or NOTHING, head.position, duration(head.age), f"{head.attempts:,}"),
        *(duration(head.due_in) if head.due_in else "now", f"{head.behind:,}"),
        shortened(head.error or NOTHING),
    ]


@click.command()
@_flags.url
@_flags.store
@_flags.as_json
@with_admin
async def replicas(admin: Admin, as_json: bool) -> None:
    """List the running routers, with their handlers and longest calls."""
    found = await admin.replicas()
    if as_json:
        for replica in found:
            print_json(msgspec.to_builtins(replica))
        return
    rows = [
        [
            *(replica.router, replica.host, str(replica.pid), replica.version, handler.name),
            *("missing" if replica.state == "missing" else handler.state, f"{handler.running:,}"),
            ", ".join(f"{duration(c.seconds)} {c.key or c.uuid}" for c in handler.calls) or NOTHING,
        ]
        for replica in found
        for handler in replica.handlers
    ]
    if rows:
        titles = ["Router", "Host", ">Pid", "Version", "Handler", "State", ">Running"]
        print_table([*titles, "Longest calls"], rows)
    paused = f" Paused: {', '.join(groups)}." if (groups := await admin.paused()) else ""
    report(f"{counted(len(found), 'replica')}.{paused}", as_json=False)


@click.command()
@_flags.url
@_group
@_flags.store
@_flags.as_json
@with_admin
async def pause(admin: Admin, group: str, as_json: bool) -> None:
    """Have a group start no more calls, in every replica, until `resume`."""
    count = await admin.pause(group)
    summary = f"Paused {group}, in {counted(count, 'replica')} and any that start later."
    report(summary, as_json, group=group, paused=True, replicas=count)


@click.command()
@_flags.url
@_group
@_flags.store
@_flags.as_json
@with_admin
async def resume(admin: Admin, group: str, as_json: bool) -> None:
    """Let a paused group go on."""
    summary = f"Resumed {group}." if await admin.resume(group) else f"{group} was not paused."
    report(summary, as_json, group=group, paused=False)
