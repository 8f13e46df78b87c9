"""`headrace jobs`: looking into a job queue, and steering it."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import wraps
from typing import Any

import anyio
import click
import msgspec
from rich.table import Column

from headrace.cli._broker import connected
from headrace.cli._console import output, table_of
from headrace.cli._exit import note
from headrace.cli._text import NOTHING, duration, print_json, printable, report
from headrace.jobs import JobQueue, JobStatus

_STATES = ("queued", "running", "done", "failed", "cancelled", "expired")
_COLUMNS = ("id", "state", "position", "owner", "priority", "attempts", "stage", "error")

_ids = click.argument("ids", metavar="ID...", nargs=-1, required=True)


@click.group()
def jobs() -> None:
    """List, retry and cancel jobs, and pause a queue.

    QUEUE is the name given to JobQueue.
    """


def _on_a_queue(action: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give a command URL and QUEUE, and call it with that queue open."""

    async def opened(url: str, queue: str, store: str | None, options: dict[str, Any]) -> None:
        async with connected(url) as bus, JobQueue(queue, bus, store) as job_queue:
            await action(job_queue, **options)

    @click.argument("url")
    @click.argument("queue")
    @click.option("--store", "--redis", metavar="URL", help="As the queue's store=, if it has one.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
    @wraps(action)
    def command(url: str, queue: str, store: str | None, **options: Any) -> None:
        anyio.run(opened, url, queue, store, options)

    return command


@jobs.command("list")
@_on_a_queue
@click.option("--owner", metavar="OWNER", help="Only this owner's.")
@click.option("--state", type=click.Choice(_STATES), help="Only those in this state.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="The most to list.",
)
async def list_jobs(queue: JobQueue, as_json: bool, **wanted: Any) -> None:
    """List the newest jobs."""
    found = await queue.list(**wanted)
    if as_json:
        for status in found:
            print_json(_fields_of(status))
        return
    if found:
        columns = [Column(name.title(), no_wrap=name == "id", overflow="fold") for name in _COLUMNS]
        rows = ([_cell(status, name) for name in _COLUMNS] for status in found)
        output().print(table_of(columns, rows))
    stats = await queue.stats()
    paused = f" Intake is paused: {stats.paused}" if stats.paused else ""
    counts = f"{stats.queued:,} queued and {stats.running:,} running"
    print(printable(f"{len(found):,} listed. The queue has {counts}.{paused}"))


@jobs.command()
@_on_a_queue
@_ids
async def show(queue: JobQueue, ids: tuple[str, ...], as_json: bool) -> None:
    """Show jobs in full, with their results."""
    for job_id in ids:
        status = await queue.status(job_id)
        if as_json:
            print_json(_fields_of(status))
        else:
            lines = [f"{name + ':':14}{_cell(status, name)}" for name in asdict(status)]
            print("\n".join(map(printable, lines)), end="\n\n")


@jobs.command()
@_on_a_queue
@_ids
async def retry(queue: JobQueue, ids: tuple[str, ...], as_json: bool) -> None:
    """Submit failed, cancelled or expired jobs again."""
    for job_id in dict.fromkeys(ids):
        new_id = await queue.retry(job_id)
        report(f"Submitted {job_id} again as {new_id}.", as_json, id=job_id, new_id=new_id)


@jobs.command()
@_on_a_queue
@_ids
async def cancel(queue: JobQueue, ids: tuple[str, ...], as_json: bool) -> None:
    """Cancel jobs, also while they run."""
    for job_id in ids:
        cancelled = await queue.cancel(job_id)
        summary = f"Cancelled {job_id}." if cancelled else f"{job_id} had already ended."
        report(summary, as_json, id=job_id, cancelled=cancelled)


@jobs.command()
@_on_a_queue
@click.option("--reason", metavar="TEXT", default="maintenance", show_default=True, help="Why.")
async def pause(queue: JobQueue, reason: str, as_json: bool) -> None:
    """Refuse new jobs. Those that are queued still run."""
    await queue.pause_intake(reason)
    report(f"Intake is paused: {reason}", as_json, paused=reason)
    if not await queue.list(limit=1):
        note("This queue has no jobs at all: check its name.")


@jobs.command()
@_on_a_queue
async def resume(queue: JobQueue, as_json: bool) -> None:
    """Accept new jobs again."""
    await queue.resume_intake()
    report("Intake is open.", as_json, paused=None)


def _fields_of(status: JobStatus) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(status)
    return fields


def _cell(status: JobStatus, name: str) -> str:
    value = getattr(status, name)
    return duration(value) if name == "eta" else NOTHING if value is None else str(value)
