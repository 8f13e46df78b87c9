"""What each page shows. Each function gives the values for the template of its name."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from headrace import HeadraceError, Message
from headrace.admin._broker import UnableError, reader_of
from headrace.admin._entries import Entry
from headrace.admin._search import Search, moment
from headrace.admin._tally import Tally
from headrace.admin._web.problems import find_problems
from headrace.admin._web.visit import Visit
from headrace.admin._web.watch import NotReadyError
from headrace.admin.text import parse_time
from headrace.pubsub.poison import RESOLVED

Values = dict[str, Any]

_ROWS = 50
_MOST_SKIPPED = 100_000


async def overview(visit: Visit) -> Values:
    series, is_counted, unable = [], True, None
    try:
        series = await visit.watch.series()
    except UnableError as error:
        unable = str(error)
    with suppress(UnableError):
        is_counted = await visit.watch.count_poison()
    try:
        with suppress(UnableError):
            await visit.watch.count_jobs()
        has_jobs = True
    except NotReadyError:
        has_jobs = is_counted = False
    queues = visit.watch.queues if has_jobs else []
    problems, unchecked = await find_problems(visit.watch, series, queues)
    return {
        "problems": problems,
        "unchecked": unchecked,
        "series": [each for each in series if each[-1].group is not None],
        "is_counted": is_counted,
        "unable": unable,
    }


async def topics(visit: Visit) -> Values:
    series = await visit.watch.series()
    return {"series": [each for each in series if not each[-1].topic.endswith(RESOLVED)]}


async def topic(visit: Visit) -> Values:
    name, reader = visit["topic"], reader_of(visit.admin.bus)
    if name not in await visit.watch.topics() and await visit.admin.lacks_topic(name):
        raise HeadraceError(f"there is no topic {name!r}")
    wanted = {field: visit.get(field) for field in ("key", "uuid", "since", "until")}
    # A page ends before a millisecond, less those of that millisecond that the last page showed.
    before, skip = visit.number("before"), visit.number("skip", _MOST_SKIPPED)
    since = parse_time(wanted["since"]).timestamp() if wanted["since"] else 0.0
    until = parse_time(wanted["until"]).timestamp() if wanted["until"] else math.inf
    search, has_ended = await visit.watch.search(
        (name, before, skip, *wanted.values()),
        Search(
            reader, name, skip + _ROWS + 1, wanted["key"], wanted["uuid"], visit.watch.stand_aside
        ),
        since,
        before / 1000 or until,
    )
    page, older = search.found[skip : skip + _ROWS], None
    if len(search.found) > skip + _ROWS:
        end = _millisecond(page[-1]) + 1
        ties = sum(_millisecond(each) < end for each in search.found[: skip + _ROWS])
        older = {"before": end, "skip": ties}
    return {
        "topic": name,
        "series": [each for each in await visit.watch.series() if each[-1].topic == name],
        "wanted": wanted,
        "messages": [(m, reader.position_of(m), await _payload(visit, m, name)) for m in page],
        "older": older,
        "read": search.read,
        "has_ended": has_ended,
    }


async def delayed(visit: Visit) -> Values:
    name = visit["topic"]
    page = await visit.admin.delayed(name, after=visit.get("after"), limit=_ROWS)
    has_more = page and await visit.admin.delayed(name, after=page[-1].receipt, limit=1)
    messages = [(message, await _payload(visit, message, name)) for message in page]
    return {"topic": name, "messages": messages, "after": page[-1].receipt if has_more else None}


async def stuck(visit: Visit) -> Values:
    return {"stuck": await visit.admin.stuck(visit.get("topic"), limit=_ROWS), "most": _ROWS}


async def poison(visit: Visit) -> Values:
    is_counted, only = await visit.watch.count_poison(), visit.get("topic")
    tallies = {
        t: each for t, each in visit.watch.tallies.items() if only in (None, t) and each.rows
    }
    return {"tallies": tallies, "is_counted": is_counted, "most": _ROWS}


async def entries(visit: Visit) -> Values:
    name, kind, skip = visit["topic"], visit.get("kind"), visit.number("skip")
    tally, is_counted = await tally_of(visit)
    rows = (each for each in reversed(tally.rows.items()) if kind in (None, each[1].kind))
    page = list(islice(rows, skip, skip + _ROWS))
    total = len(tally.rows) if kind is None else tally.kinds[kind]
    newest = page and await _entry_at(visit, page[0][0].id, page[0][0].poisoned_at_ms)
    return {
        "topic": name,
        "kind": kind,
        "rows": page,
        "total": total,
        "newest": newest,
        "older": skip + _ROWS if total > skip + _ROWS else None,
        "is_counted": is_counted,
    }


async def entry(visit: Visit) -> Values:
    found = await entry_of(visit)
    payload = await _payload(visit, found.message, found.fact("topic") or "")
    return {"topic": visit["topic"], "entry": found, "payload": payload}


async def jobs(visit: Visit) -> Values:
    await visit.watch.count_jobs()
    queues = []
    for name in visit.watch.queues:
        async with visit.admin.queue(name) as opened:
            queues.append((name, await opened.counts(), await opened.stats()))
    return {"queues": queues}


async def queue(visit: Visit) -> Values:
    await visit.watch.count_jobs()
    owner, state = visit.get("owner"), cast(Any, visit.get("state"))
    async with visit.admin.queue(visit["queue"]) as opened:
        found = await opened.list(owner, state, _ROWS + 1, before=visit.get("before"))
        return {
            "queue": opened.name,
            "owner": owner,
            "state": state,
            "jobs": found[:_ROWS],
            "older": found[-2].id if len(found) > _ROWS else None,
            "retried": await visit.admin.retries(opened).made([each.id for each in found]),
            "counts": await opened.counts(owner),
            "stats": await opened.stats(),
        }


async def job(visit: Visit) -> Values:
    async with visit.admin.queue(visit["queue"]) as opened:
        status = await opened.status(job_id := visit["id"])
        return {
            "queue": opened.name,
            "job": status,
            "steps": await opened.steps(job_id),
            "after": await opened.after(job_id),
            "retried_as": (await visit.admin.retries(opened).made([job_id])).get(job_id),
        }


async def replicas(visit: Visit) -> Values:
    return {"replicas": await visit.admin.replicas(), "paused": await visit.admin.paused()}


async def tally_of(visit: Visit) -> tuple[Tally, bool]:
    """The tally of the request's topic, and whether it is complete."""
    watch, name = visit.watch, visit["topic"]
    is_counted = await watch.count_poison()
    if is_counted and name not in watch.tallies:
        raise HeadraceError(f"there is no poison topic {name!r}")
    return watch.tallies.get(name) or Tally(visit.admin.bus, name, watch.stand_aside), is_counted


async def entry_of(visit: Visit) -> Entry:
    """The entry that the request names by `id`. Its time, `at`, makes it quick to find."""
    if (found := await _entry_at(visit, visit["id"], visit.number("at"))) is None:
        raise HeadraceError(f"{visit['topic']!r} has no entry {visit['id']!r}")
    return found


async def _entry_at(visit: Visit, position: str, millisecond: int) -> Entry | None:
    reader = reader_of(visit.admin.bus)
    since, until = moment((millisecond - 1) / 1000), moment((millisecond + 2) / 1000)
    async with visit.admin.history(visit["topic"], since=since, until=until) as batches:
        async for batch in batches:
            for message in batch:
                if reader.position_of(message) == position:
                    return Entry(message, position)
    return None


async def _payload(visit: Visit, message: Message, topic: str) -> bytes:
    return await visit.admin.decoded(message, topic) or message.payload


def _millisecond(message: Message) -> int:
    return math.floor((message.published_at or 0) * 1000 + 1e-3)


PAGES: dict[str, Callable[[Visit], Awaitable[Values]]] = {"": overview} | {
    page.__name__: page
    for page in (topics, topic, delayed, stuck, poison, entries, entry, jobs, queue, job, replicas)
}
