"""What is wrong now, for the first screen."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from headrace.admin._broker import UnableError, reader_of
from headrace.admin._meter import GroupStats
from headrace.admin._stuck import in_groups
from headrace.admin._web.watch import Watch
from headrace.admin.text import counted, duration
from headrace.backend import ListsStuckKeys
from headrace.jobs import JobStatus

_RECENT = 3600.0
_OLD_BACKLOG = _LONG_CALL = 60.0
_GROWTH_READINGS = 4
_MOST_COUNTED = 100


@dataclass(frozen=True, slots=True)
class Problem:
    """A line of the first screen, and the page that it leads to."""

    level: Literal["bad", "warn"]
    title: str
    detail: str | None
    page: str
    fields: dict[str, str] = field(default_factory=dict)


async def find_problems(
    watch: Watch, series: Sequence[Sequence[GroupStats]], queues: Sequence[str]
) -> tuple[list[Problem], dict[str, str]]:
    """The problems, worst first, and for each kind that cannot be looked for, the reason."""
    found = [problem for readings in series if (problem := _of_backlog(readings))]
    finders = {"Replicas": _of_replicas, "Stuck keys": _of_stuck_keys, "Poison": _of_poison}
    if not isinstance(watch.admin.bus, ListsStuckKeys):
        del finders["Stuck keys"]
        found += [problem for readings in series if (problem := _of_pending(readings[-1]))]
    unchecked = {}
    for kind, finder in (finders | {"Jobs": partial(_of_jobs, queues)}).items():
        try:
            found += [problem async for problem in finder(watch)]
        except UnableError as error:
            unchecked[kind] = str(error)
    return sorted(found, key=lambda problem: problem.level), unchecked


def _of_backlog(readings: Sequence[GroupStats]) -> Problem | None:
    now = readings[-1]
    sizes = [(each.waiting or 0) - (each.set_aside or 0) for each in readings][-_GROWTH_READINGS:]
    is_growing = len(sizes) == _GROWTH_READINGS and sizes == sorted(set(sizes))
    is_old = sizes[-1] > 0 and not now.set_aside and (now.oldest_age or 0) > _OLD_BACKLOG
    if not (is_growing or is_old):
        return None
    title = f"{now.group} is {'falling further ' if is_growing else ''}behind on {now.topic}"
    detail = f"{counted(now.waiting or 0, 'message')} waiting"
    detail += f", the oldest for {duration(now.oldest_age)}" if now.oldest_age else ""
    return Problem("warn", title, detail, "topic", {"topic": now.topic})


def _of_pending(now: GroupStats) -> Problem | None:
    """Where stuck keys cannot be listed, a message that keeps failing shows only by its age."""
    if now.waiting or not now.pending or (now.oldest_age or 0) <= _OLD_BACKLOG:
        return None
    title = f"{now.group} has an unfinished message that is {duration(now.oldest_age)} old"
    return Problem("warn", title, "It may be failing.", "topic", {"topic": now.topic})


async def _of_replicas(watch: Watch) -> AsyncIterator[Problem]:
    for replica in await watch.admin.replicas():
        where = f"{replica.host}, pid {replica.pid}"
        if replica.state == "missing":
            yield Problem("bad", f"A replica of {replica.router} is missing", where, "replicas")
            continue
        for handler in replica.handlers:
            if handler.state in ("stalled", "reconnecting"):
                yield Problem("bad", f"{handler.name} is {handler.state}", where, "replicas")
            elif handler.calls and (seconds := handler.calls[0].seconds) > _LONG_CALL:
                title = f"A call of {handler.name} has run for {duration(seconds)}"
                yield Problem("warn", title, where, "replicas")
    for group in await watch.admin.paused():
        yield Problem("warn", f"{group} is paused", "It starts no calls.", "replicas")


async def _of_stuck_keys(watch: Watch) -> AsyncIterator[Problem]:
    waiting = await in_groups(watch.admin.bus, await watch.topics(), _MOST_COUNTED)
    stuck = [each for each in waiting if each.head.attempts]  # The others were only put off.
    errors = {each[:2]: each.head.error for each in reversed(stuck)}
    for (topic, group), count in Counter(each[:2] for each in stuck).items():
        title = f"{_at_least(count, 'key')} stuck in {group}"
        yield Problem("bad", title, errors[topic, group], "stuck", {"topic": topic})


async def _of_poison(watch: Watch) -> AsyncIterator[Problem]:
    reader_of(watch.admin.bus)
    recently = (time.time() - _RECENT) * 1000
    for topic, tally in watch.tallies.items():
        if tally.rows:
            new = sum(mark.poisoned_at_ms > recently for mark in tally.rows)
            title = f"{counted(len(tally.rows), 'poisoned message')} in {topic}"
            title += f", {new:,} in the last hour" if new else ""
            [(kind, _)] = tally.kinds.most_common(1)
            yield Problem("bad" if new else "warn", title, kind, "poison", {"topic": topic})


async def _of_jobs(queues: Sequence[str], watch: Watch) -> AsyncIterator[Problem]:
    admin = watch.admin
    for name in queues:
        async with admin.queue(name) as queue:
            failed = await queue.list(state="failed", limit=_MOST_COUNTED)
            retried = await admin.retries(queue).made([job.id for job in failed])
            paused = (await queue.stats()).paused
        failed = [job for job in failed if job.id not in retried and _has_just_ended(job)]
        if failed:
            title = f"{_at_least(len(failed), 'job')} failed in {name} in the last hour"
            yield Problem(
                "bad", title, failed[0].error, "queue", {"queue": name, "state": "failed"}
            )
        if paused:
            yield Problem("warn", f"{name} takes no new jobs", paused, "queue", {"queue": name})


def _has_just_ended(job: JobStatus) -> bool:
    return job.ended_at is not None and job.ended_at.timestamp() > time.time() - _RECENT


def _at_least(count: int, noun: str) -> str:
    return counted(count, noun) + (" or more" if count >= _MOST_COUNTED else "")
