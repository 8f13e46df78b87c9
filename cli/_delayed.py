"""`headrace delayed`: the messages that have yet to join their topic."""

import click

from headrace import HeadraceError, Message
from headrace.admin import Admin
from headrace.admin.text import NOTHING, counted, local_time
from headrace.cli import _flags
from headrace.cli._broker import with_admin
from headrace.cli._console import print_table
from headrace.cli._exit import note
from headrace.cli._text import fields_of, payload_of, print_json, report, shortened


@click.group()
def delayed() -> None:
    """List and cancel delayed messages."""


@delayed.command("list")
@_flags.url_and_topic
@_flags.limit("The most to list.")
@_flags.codec
@_flags.as_json
@with_admin
async def list_delayed(admin: Admin, topic: str, limit: int, as_json: bool) -> None:
    """List them, soonest first."""
    found: list[Message] = []
    while len(found) <= limit:
        after = found[-1].receipt if found else None
        if not (page := await admin.delayed(topic, after=after, limit=limit + 1 - len(found))):
            break
        found += page
    if len(found) > limit:
        note(f"There are more than the {limit:,} shown: raise --limit to see them.")
    rows = []
    for message in found[:limit]:
        due = message.deliver_at.timestamp() if message.deliver_at else None
        if as_json:
            fields = await fields_of(admin, message, topic)
            print_json({"due_at": due, "timer": message.timer} | fields)
        else:
            names = (each or NOTHING for each in (message.uuid, message.timer, message.key))
            payload = await payload_of(admin, message, topic)
            rows.append([local_time(due), *names, shortened(payload)])
    if rows:
        print_table(["<Due", "<Uuid", "Timer", "Key", "Payload"], rows)
    elif not as_json:
        report(f"Nothing is delayed on {topic}.", as_json=False)


@delayed.command()
@_flags.url_and_topic
@click.argument("uuids", metavar="[UUID]...", nargs=-1)
@click.option("--timer", "timers", metavar="NAME", multiple=True, help="May be repeated.")
@_flags.as_json
@with_admin
async def cancel(
    admin: Admin, topic: str, uuids: _flags.Names, timers: _flags.Names, as_json: bool
) -> None:
    """Drop messages by uuid, or if they have one, by timer."""
    if not uuids and not timers:
        raise click.UsageError("Give a UUID or --timer")
    uuids, timers = tuple(dict.fromkeys(uuids)), tuple(dict.fromkeys(timers))
    missed = [uuid for uuid in uuids if not await admin.cancel_delayed(topic, uuid)]
    missed += [timer for timer in timers if not await admin.cancel_delayed(topic, timer=timer)]
    count = len(uuids) + len(timers) - len(missed)
    report(f"Cancelled {counted(count, 'message')}.", as_json, cancelled=count)
    if missed:
        raise HeadraceError(
            f"{missed[0]!r} is not delayed on {topic!r}: it may have come due, or need --timer"
        )
