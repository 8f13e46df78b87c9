"""`headrace jobs`: looking into a job queue, and steering it."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import wraps
from typing import Any

import click
import msgspec

from headrace import HeadraceError
from headrace.admin import Admin
from headrace.admin.text import NOTHING, counted, duration
from headrace.backend import decode_text
from headrace.cli import _flags
from headrace.cli._broker import with_admin
from headrace.cli._console import print_table
from headrace.cli._exit import note
from headrace.cli._text import print_json, report
from headrace.jobs import JobQueue, JobStatus
from headrace.lowlevel import printable

_STATES = ("queued", "running", "done", "failed", "cancelled", "expired")
_COLUMNS = ("id", "state", "position", "owner", "priority", "attempts", "stage", "error")

_ids = click.argument("ids", metavar="ID...", nargs=-1, required=True)
_store = click.option(
    "--store", "--redis", metavar="URL", help="The queue's store=, if it has one."
)


@click.group()
def jobs() -> None:
    """List, retry and cancel jobs, and pause a queue.

    QUEUE is the name given to JobQueue.
    """


def _on_a_queue(action: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give a command URL and QUEUE, and call it with the `Admin` and that queue."""

    @wraps(action)
    async def opened(admin: Admin, queue: str, **options: Any) -> None:
        async with admin.queue(queue) as job_queue:
            await action(admin, job_queue, **options)

    return _flags.url(click.argument("queue")(_store(_flags.as_json(with_admin(opened)))))


@jobs.command()
@_flags.url
@_store
@_flags.as_json
@with_admin
async def stats(admin: Admin, as_json: bool) -> None:
    """List the queues, with how many jobs each has in each state."""
    rows = []
    for name in await admin.queues():
        async with admin.queue(name) as queue:
            counts, figures = await queue.counts(), await queue.stats()
        if as_json:
            print_json({"queue": name} | asdict(figures) | {"counts": counts})
        numbers = (f"{count:,}" for count in counts.values())
        rows.append([name, *numbers, duration(figures.waiting_time), figures.paused or NOTHING])
    if not as_json and rows:
        print_table(["Queue", *(f">{each.title()}" for each in _STATES), ">Wait", "Paused"], rows)
    elif not as_json:
        print("There is no job queue.")


@jobs.command("list")
@_on_a_queue
@click.option("--owner", metavar="OWNER", help="Only this owner's.")
@click.option("--state", type=click.Choice(_STATES), help="Only those in this state.")
@_flags.limit("The most to list.")
async def list_jobs(_: Admin, queue: JobQueue, as_json: bool, **wanted: Any) -> None:
    """List the newest jobs."""
    found = await queue.list(**wanted)
    if as_json:
        for status in found:
            print_json(_fields_of(status))
        return
    if found:
        rows = ([_cell(status, name) for name in _COLUMNS] for status in found)
        print_table(["<Id", *map(str.title, _COLUMNS[1:])], rows)
    stats = await queue.stats()
    paused = f" Intake is paused: {stats.paused}" if stats.paused else ""
    counts = f"{stats.queued:,} queued and {stats.running:,} running"
    print(printable(f"{len(found):,} listed. The queue has {counts}.{paused}"))


@jobs.command()
@_on_a_queue
@_ids
async def show(_: Admin, queue: JobQueue, ids: tuple[str, ...], as_json: bool) -> None:
    """Show jobs in full, with their steps and results."""
    for job_id in ids:
        status = await queue.status(job_id)
        after, steps = await queue.after(job_id), await queue.steps(job_id)
        if as_json:
            results = {name: msgspec.Raw(result) for name, result in steps.items()}
            print_json(_fields_of(status) | {"after": after, "steps": results})
            continue
        facts = [(name, _cell(status, name)) for name in asdict(status) if name != "traceback"]
        facts += [("after", each) for each in after]
        facts += [("step", f"{name}={decode_text(result)}") for name, result in steps.items()]
        lines = [printable(f"{name + ':':14}{value}") for name, value in facts]
        print(*lines, printable(status.traceback or "", keep="\n"), sep="\n")


@jobs.command()
@_on_a_queue
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every failed job not yet retried.")
async def retry(
    admin: Admin, queue: JobQueue, ids: tuple[str, ...], everything: bool, as_json: bool
) -> None:
    """Submit failed, cancelled or expired jobs again."""
    if bool(ids) == everything:
        raise click.UsageError("Give either IDs or --all")
    retries, count = admin.retries(queue), 0
    named = ((job_id, await retries.retry(job_id)) for job_id in dict.fromkeys(ids))
    async for job_id, new_id in retries.retry_all() if everything else named:
        report(f"Submitted {job_id} again as {new_id}.", as_json, id=job_id, new_id=new_id)
        count += 1
    if everything and not as_json:
        print(f"Retried {counted(count, 'job')}.")
    if retries.left:
        raise HeadraceError(f"left {counted(len(retries.left), 'job')}: {retries.left[0]}")


@jobs.command()
@_on_a_queue
@_ids
async def cancel(_: Admin, queue: JobQueue, ids: tuple[str, ...], as_json: bool) -> None:
    """Cancel jobs, also while they run."""
    for job_id in ids:
        cancelled = await queue.cancel(job_id)
        summary = f"Cancelled {job_id}." if cancelled else f"{job_id} had already ended."
        report(summary, as_json, id=job_id, cancelled=cancelled)


@jobs.command()
@_on_a_queue
@click.option("--reason", metavar="TEXT", default="maintenance", show_default=True, help="Why.")
async def pause(_: Admin, queue: JobQueue, reason: str, as_json: bool) -> None:
    """Refuse new jobs. Those that are queued still run."""
    await queue.pause_intake(reason)
    report(f"Intake is paused: {reason}", as_json, paused=reason)
    if not await queue.list(limit=1):
        note("This queue has no jobs at all: check its name.")


@jobs.command()
@_on_a_queue
async def resume(_: Admin, queue: JobQueue, as_json: bool) -> None:
    """Accept new jobs again."""
    await queue.resume_intake()
    report("Intake is open.", as_json, paused=None)


def _fields_of(status: JobStatus) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(status)
    return fields


def _cell(status: JobStatus, name: str) -> str:
    value = getattr(status, name)
    return duration(value) if name == "eta" else NOTHING if value is None else str(value)
