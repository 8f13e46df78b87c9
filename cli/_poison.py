"""`headrace poison`: looking at failed messages, and deciding what becomes of them."""

from contextlib import AsyncExitStack
from typing import IO, Any

import anyio
import click

from headrace.admin import Admin, Choice, Entry
from headrace.admin.text import NOTHING, counted, local_time
from headrace.cli import _flags
from headrace.cli._broker import connected, with_admin
from headrace.cli._console import print_table, progress_bar
from headrace.cli._exit import Status, note
from headrace.cli._text import fields_of, payload_of, print_json, report, shortened
from headrace.lowlevel import escaped, printable

_MOST_ROWS = 100
_FACTS = ("topic", "handler", "group", "attempts", "reason", "position")

_ids = click.argument("names", metavar="[ID]...", nargs=-1)
_all = click.option("--all", "everything", is_flag=True, help="Every unresolved entry.")
_handler = click.option("--handler", metavar="NAME", help="Only what this handler failed.")
_reason = click.option("--reason", metavar="TEXT", help="Only if the reason has this in it.")


@click.group()
def poison() -> None:
    """Work through the messages that failed.

    TOPIC is the one given to PoisonQueue. An ID is an entry's, as `list` shows it, or a message's
    uuid, which stands for all its entries.
    """


@poison.command("list")
@_flags.url_and_topic
@_handler
@_reason
@_flags.codec
@_flags.as_json
@with_admin
async def list_entries(admin: Admin, topic: str, as_json: bool, **wanted: Any) -> None:
    """List the entries not yet requeued or dropped."""
    rows: list[list[str]] = []
    total = 0
    async for entries in admin.poison(topic).entries(Choice(**wanted)):
        total += len(entries)
        if as_json:
            for entry in entries:
                print_json(await _fields_of(admin, entry))
        else:
            rows += map(_row_for, entries[: _MOST_ROWS - len(rows)])
    await _note_if_absent(admin, topic, total)
    if as_json:
        return
    if rows:
        print_table(["<Id", "<Poisoned", "Handler", "Reason"], rows)
    rest = f"; these are the first {len(rows)}, and --json lists all" if total > len(rows) else ""
    print(f"{_entries(total)} unresolved{rest}.")


@poison.command()
@_flags.url_and_topic
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@_flags.codec
@_flags.as_json
@with_admin
async def show(admin: Admin, topic: str, names: _flags.Names, as_json: bool) -> None:
    """Show entries in full, with metadata, payload and traceback."""
    async for entries in admin.poison(topic).entries(Choice(frozenset(names))):
        for entry in entries:
            if as_json:
                print_json(await _fields_of(admin, entry))
            else:
                print(await _page_for(admin, entry), end="\n\n")


@poison.command()
@_flags.url_and_topic
@_ids
@_all
@_handler
@_reason
@click.option("--payload", type=click.File("rb"), metavar="FILE", help="Send this, for one ID.")
@click.option("--to", metavar="URL", help="The broker that the handler reads, if it is another.")
@click.option("--broadcast", is_flag=True, help="Send entries that name no group to every reader.")
@_flags.as_json
def requeue(
    url: str,
    topic: str,
    payload: IO[bytes] | None,
    to: str | None,
    broadcast: bool,
    as_json: bool,
    **chosen: Any,
) -> Status:
    """Give messages back to the group that failed them.

    If it is interrupted, run it again: nothing is lost, though a few may be sent twice.
    """

    async def send(choice: Choice, new_payload: bytes | None) -> Status:
        async with AsyncExitStack() as stack:
            admin = await stack.enter_async_context(connected(url))
            source = await stack.enter_async_context(connected(to)) if to else admin
            result = await admin.poison(topic).requeue(
                choice,
                source=source.bus,
                broadcast=broadcast,
                payload=new_payload,
                on_progress=stack.enter_context(progress_bar("Requeuing", None)),
            )
            await _note_if_absent(admin, topic, result.count)
        report(f"Requeued {_entries(result.count)}.", as_json, requeued=result.count)
        for obstacle, count in result.left.items():
            note(f"headrace: left {_entries(count)}: {obstacle}")
        return Status.FAILED if result.left else Status.OK

    return anyio.run(send, _choice(**chosen), None if payload is None else payload.read())


@poison.command()
@_flags.url_and_topic
@_ids
@_all
@_handler
@_reason
@_flags.as_json
def drop(url: str, topic: str, as_json: bool, **chosen: Any) -> None:
    """Give up on entries, and list them no more."""

    async def mark(choice: Choice) -> None:
        async with connected(url) as admin:
            await _note_if_absent(admin, topic, count := await admin.poison(topic).drop(choice))
        report(f"Dropped {_entries(count)}.", as_json, dropped=count)

    anyio.run(mark, _choice(**chosen))


def _choice(names: _flags.Names, everything: bool, **wanted: Any) -> Choice:
    if bool(names) == everything:
        raise click.UsageError("Give either IDs or --all")
    return Choice(frozenset(names), **wanted)


async def _note_if_absent(admin: Admin, topic: str, found: int) -> None:
    """It is no error, since a poison topic comes to be only with its first entry."""
    if not found and await admin.lacks_topic(topic):
        note(f"There is no topic {topic}: nothing was ever put there, or it is misspelt.")


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


async def _fields_of(admin: Admin, entry: Entry) -> dict[str, object]:
    facts: dict[str, object] = {name: entry.fact(name) for name in (*_FACTS, "traceback")}
    attempts = entry.fact("attempts") or ""
    facts["attempts"] = int(attempts) if attempts.isdecimal() else None
    facts["first_published_at"] = entry.first_published_at
    message = await fields_of(admin, entry.original(), entry.fact("topic") or "")
    return {"id": entry.id} | facts | message


def _row_for(entry: Entry) -> list[str]:
    handler, reason = entry.fact("handler") or NOTHING, printable(entry.fact("reason") or NOTHING)
    return [entry.id, local_time(entry.message.published_at), handler, shortened(reason)]


async def _page_for(admin: Admin, entry: Entry) -> str:
    message = entry.original()
    lines = [
        ("id", entry.id),
        ("poisoned", local_time(message.published_at)),
        *((name, printable(entry.fact(name) or "")) for name in _FACTS),
        ("published", local_time(entry.first_published_at)),
        ("uuid", message.uuid),
        ("key", message.key),
        *(("metadata", f"{name}={value}") for name, value in message.metadata.items()),
        ("payload", await payload_of(admin, message, entry.fact("topic") or "")),
    ]
    page = "\n".join(f"{name:10}{escaped(value or NOTHING)}" for name, value in lines)
    traceback = printable(entry.fact("traceback") or "", keep="\n")
    return f"{page}\n{traceback}" if traceback else page
