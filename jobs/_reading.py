"""Reading jobs from the store, as statuses."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

from headrace import ArgumentTypeError, Backoff, Message, Reject
from headrace.backend import retry
from headrace.jobs._entries import PAGE
from headrace.jobs._errors import UnknownJob
from headrace.jobs._requests import stored_message
from headrace.jobs._status import FINAL_STATES, JobStatus
from headrace.jobs._store import EVERY, JobStore
from headrace.jobs._watching import Watchers
from headrace.lowlevel import Function

View = dict[str, Any]
"""What the command `read` gives."""

_LISTED_REQUEST = 64 * 1024  # Where many jobs are read, a larger request is left out.
_LISTED_AT_ONCE = 500
_OUTAGE_RETRY = Backoff(initial=0.5, maximum=0.5, jitter=0)


class Reader:
    """Decodes requests and results as the worker's annotations say.

    Attributes:
        function: The worker's, if this process has declared one.
    """

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._watchers = Watchers(store)
        self.function: Function | None = None

    async def read(self, job_id: str, most_bytes: int = EVERY) -> tuple[View, Any]:
        """The job, and the queue's totals. Raises `UnknownJob`."""
        job, totals = await self._store.ask(("read", job_id, most_bytes), ("totals",))
        if not job:
            raise self.unknown(job_id)
        return job, totals

    async def newest(self, sets: list[str], limit: int, before: str | None) -> list[JobStatus]:
        """The newest jobs of these sets, or those that follow the job `before` in that order."""
        last, found = before and (await self.read(before, 0))[0], list[JobStatus]()
        while count := min(limit - len(found), _LISTED_AT_ONCE):
            age = f"{last['since']:013}{last['number']:012}" if last else "~"
            commands = [("newest", name, count, age, _LISTED_REQUEST) for name in sets]
            totals, *views = await self._store.ask(("totals",), *commands)
            page = sorted(chain(*views), key=itemgetter("since", "number"), reverse=True)[:count]
            found += [self.describe(job, totals) for job in page]
            if len(page) < count:
                break
            last = page[-1]
        return found

    async def after(self, job_id: str, count: int) -> list[list[str]]:
        """The ids of the job's `count` inputs, in pages."""
        commands = [("part", job_id, f"after{page}") for page in range(-(-count // PAGE))]
        return [page.split("\n") for page in (await self._store.run(*commands) if commands else ())]

    async def inputs(self, job_id: str, count: int) -> list[JobStatus]:
        found = []
        for ids in await self.after(job_id, count):
            views = await self._store.run(*[("read", each, _LISTED_REQUEST) for each in ids])
            found += [self.describe(view, None) for view in views]
        return found

    async def follow(
        self, job_id: str, *, in_full: bool, type: Any = None
    ) -> AsyncGenerator[JobStatus, None]:
        """The status after each change. Unless `in_full`, a change of position is none."""
        previous, read = None, partial(self.read, job_id, EVERY if in_full else _LISTED_REQUEST)
        async with self._watchers.watching(job_id) as watch:
            while True:
                watch.reset()
                if previous is None:
                    job, totals = await read()
                else:  # Once it has begun, a watch outlasts an outage.
                    job, totals = await retry(read, lambda *_: None, _OUTAGE_RETRY)
                status = self.describe(job, totals, type)
                if (current := replace(status, eta=None, request=None)) != previous:
                    previous = current
                    yield status
                if status.state in FINAL_STATES:
                    return
                positions = in_full and status.position is not None
                await watch.wait(job["check_in"] / 1000 or None, positions=positions)

    def describe(self, job: View, totals: Any, type: Any = None) -> JobStatus:
        message = stored_message(job["request"], job["id"]) if job["request"] else None
        return JobStatus(
            id=job["id"],
            state=job["state"],
            stage=job["stage"] or None,
            attempts=job["attempts"],
            position=None if job["position"] < 0 else job["position"],
            eta=_estimate(job, Counter(totals or {})),
            result=self._result(job["result"], message, type) if job["result"] else None,
            error=job["error"] or None,
            owner=job["owner"] or None,
            priority=job["priority"],
            request=None if message is None else self.request_in(message),
            key=job["key"] or None,
            submitted_at=_time(job["submitted"] or job["since"]),
            started_at=_time(job["started"]),
            ended_at=_time(job["ended"]),
            due_at=_time(job["due"]),
            worker=job["worker"].rpartition("/")[0] or None,
            traceback=job["traceback"] or None,
        )

    def unknown(self, job_id: str) -> UnknownJob:
        return UnknownJob(
            f"queue {self._store.queue!r} has no job {job_id!r}: it was never submitted, or it "
            "ended longer ago than keep_for"
        )

    def request_in(self, message: Message) -> Any:
        """If the annotation is wrong, or has changed since, the data is still good."""
        for function in self._takers_of(message)[:1]:
            with suppress(Reject, ArgumentTypeError):
                return function.decode(message)
        with suppress(Reject):
            return message.json()
        return message.payload

    def _result(self, result: str, request: Message | None, type: Any) -> Any:
        if type is not None:
            return Message(result).json(type)
        takers = self._takers_of(Message() if request is None else request)
        if len(takers) == 1 and takers[0].reads != "batch":
            with suppress(Reject, ArgumentTypeError):
                return Message(result).json(takers[0].returns())
        return Message(result).json()

    def _takers_of(self, message: Message) -> list[Function]:
        return [] if self.function is None else self.function.takers_of(message)


def _time(milliseconds: int) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, UTC) if milliseconds else None


def _estimate(job: View, totals: Counter[str]) -> float | None:
    if job["state"] in FINAL_STATES or not (ended := totals["ended"]):
        return None
    duration = totals["ran"] / ended
    if job["state"] == "running":
        return float(max(duration - job["now"] + job["started"], 0) / 1000)
    if job["position"] < 0 and not job["due"]:
        return None  # It waits for other jobs.
    # Idle time is left out of the rate, or a quiet hour would make every burst look endless.
    wait = max(job["position"] * totals["busy"] / ended, job["due"] - job["now"], 0)
    return float((wait + duration) / 1000)
