"""The commands that a store takes for its callers. No I/O of its own.

Commands take and give only text, whole numbers, booleans, lists and dicts, with False for nothing,
since `_commands.lua` mirrors this file.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from headrace.jobs._entries import NOT_DUE, JobEntry
from headrace.jobs._life import MOST_AT_ONCE, Life
from headrace.jobs._order import JobOrder, Rows, turn_numbers
from headrace.jobs._status import FINAL_STATES
from headrace.jobs._store import EVERY, LARGEST_REQUEST, TEXT_PER_CALL, Command, Options

MOST_SUPERSEDED = 100
WORKER_DIED = "its worker died, or lost its lease, during the last attempt"
NEVER_RAN = "middleware acked it without letting it run"
SHOWN = (
    *("id", "number", "since", "state", "stage", "attempts", "error", "owner", "priority", "key"),
    *("submitted", "started", "ended", "due", "worker", "inputs", "superseded"),
)

Reply = list[Any] | Literal[False]

_submissions = msgspec.json.Decoder(tuple[Options, list[tuple[str, str, str]]])


class Commands:
    """Takes commands at the moment `now`. The caller makes them atomic, and passes on `events`."""

    def __init__(self, rows: Rows, now: int, keep_for: int) -> None:
        self._rows, self._queue, self._order, self._now = rows, rows.queue, JobOrder(rows), now
        self._life = Life(rows, self._order, now, keep_for)
        self._find = self._life.find
        self.events = self._order.events
        self._life.sweep()

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies of the methods that the commands name."""
        replies = []
        for name, *arguments in commands:
            reply = getattr(self, name)(*arguments)
            replies.append(False if reply is None else reply)
            self._life.sweep()
        return replies

    def submit(self, submission: str, _count: int) -> str:
        """Add those of the jobs that are not known, or say why the intake is paused."""
        if not self._queue.paused:
            self.admit(submission, self._now)
        return self._queue.paused

    def admit(self, submission: str, submitted: int) -> None:
        """Add the jobs of a submission that was accepted at that time."""
        options, jobs = _submissions.decode(submission)
        known = [] if options.fresh else [("job", job_id) for job_id, _, _ in jobs]
        self._rows.load(known + turn_numbers(options.priority, options.owner))
        for job_id, key, request in jobs:
            if job := None if options.fresh else self._find(job_id):
                if _is_whole(job):
                    continue
                self._order.forget(job)
            job = JobEntry(job_id, self._order.next_number(), submitted + options.delay)
            job.owner, job.priority, job.submitted = options.owner, options.priority, submitted
            job.deadline = options.ttl and job.since + options.ttl
            self._store(job, key, request)
            if replaced := self._supersede(key) if options.supersede else options.superseded:
                self._rows.put("superseded", job_id, replaced)
                job.superseded = True
            for number, page in enumerate(options.after):
                self._rows.put(f"after{number}", job_id, page)
            if options.inputs:
                job.inputs, job.follow_up = options.inputs, True
                self._life.changed(job)
                self._order.move(job, "dependent")
            else:
                self._life.enter(job)

    def receive(self, job_id: str, request: str, key: str) -> None:
        """Make a job of a message from the queue's topic."""
        if self._rows.get("number", copy := f"message:{job_id}"):  # An earlier release sent it.
            return self._rows.put("number", copy, None)
        job = self._find(job_id) or JobEntry(job_id, self._order.next_number(), self._now)
        if job.stored:
            return None
        self._store(job, key, request)
        if job.state not in FINAL_STATES:
            return self._life.enter(job)
        self._life.changed(job)
        self.events["work"]["ended"] = None
        return self._order.move(job, "ended")

    def unknown(self, job_ids: list[str]) -> str | None:
        """The first of these that is no job's."""
        self._rows.load(("job", job_id) for job_id in job_ids)
        return next((each for each in job_ids if not _is_whole(self._find(each))), None)

    def cancel(self, job_id: str) -> Reply:
        """Whether this ended the job."""
        return (job := self._find(job_id)) is not None and [self._cancel(job)]

    def cancel_page(self, name: str, before: str, owner: str) -> list[Any]:
        """Cancel a set's last jobs, or one owner's of them. How many, and where to go on."""
        jobs = self._order.first(name, MOST_AT_ONCE, before, reverse=True)
        rest = len(jobs) == MOST_AT_ONCE and jobs[-1].listings()[name]
        return [sum(self._cancel(job) for job in jobs if owner in ("", job.owner)), rest]

    def pause(self, reason: str) -> None:
        self._queue.paused = reason

    def take(
        self, member: str, lease: int, ticket: str, limit: int, per_owner: int, max_attempts: int
    ) -> list[Any]:
        """The next jobs, and how long to wait for more. With `max_attempts`, start them too."""
        self._queue.members[member] = self._now + lease
        order, skipped = self._order, 0
        taken: list[tuple[JobEntry, Any]] = []
        while len(taken) < limit and (ready := order.first("ready", limit - len(taken) + skipped)):
            if skipped >= MOST_AT_ONCE:
                return [self._held(taken), 1]
            self._rows.load(key for job in ready for key in turn_numbers(job.priority, job.owner))
            readied = order.readied
            for job in ready:
                if len(taken) == limit or readied != order.readied:
                    break
                if self._life.is_kept(job) and job.pool == "ready" and self._fits(job, per_owner):
                    order.end_turn(job, served=True)
                    job.holder, job.ticket = member, ticket
                    starts = job.attempts < max_attempts
                    taken.append((job, starts and [self._life.start(job, ticket)]))
                    order.move(job, "held")
                else:
                    skipped += 1
        return [self._held(taken), self._time_until(self._queue.next_check)]

    def take_ended(self, member: str, lease: int, ticket: str) -> list[list[Any]]:
        """Jobs whose end has yet to be published, each with its id, request and ending."""
        self._queue.members[member] = self._now + lease
        taken, size = [], 0
        for job in self._order.first("ended", MOST_AT_ONCE // 5):
            if size < TEXT_PER_CALL:
                job.holder, job.ticket, size = member, ticket, size + job.size
                self._order.move(job, "announcing")
                taken.append(job)
        self._rows.load(("request", job.id) for job in taken)
        return [[job.id, self.part(job.id, "request"), _progress_of(job)] for job in taken]

    def claim(self, job_id: str, ticket: str, run: str, max_attempts: int) -> Reply:
        """Begin an attempt, unless the job has ended or must end now. False if it is another's."""
        if (job := self._find(job_id)) is None or job.ticket != ticket:
            return False
        waited: int | bool = False
        if job.state not in FINAL_STATES and job.run != run:
            if job.attempts >= max_attempts:
                job.error = WORKER_DIED if job.state == "running" else job.error or NEVER_RAN
                self._life.end(job, "failed", ticket)
            else:
                waited = self._life.start(job, run)
                self._order.save(job)
        return _progress_of(job, waited)

    def progress(self, job_id: str, run: str, stage: str) -> None:
        """Set the stage, if `run` is still the job's attempt."""
        if (job := self._find(job_id)) is not None and job.state == "running" and job.run == run:
            job.stage = stage
            self._life.changed(job)
            self._order.save(job)

    def finish(self, job_id: str, result: str, ticket: str) -> Reply:
        """Store a result, even from a worker that has lost the job. Replies as `claim` does."""
        if (job := self._find(job_id)) is None:
            return False
        if job.state not in FINAL_STATES:
            self._rows.put("result", job_id, result)
            if job.error:
                self._rows.put("traceback", job_id, None)
            job.error = ""
            self._life.end(job, "done", ticket)
        return job.ticket == ticket and _progress_of(job)

    def fail(
        self, job_id: str, traceback: str, ticket: str, run: str, error: str, is_last: bool
    ) -> Reply:
        """End an attempt that failed. Replies as `claim` does."""
        if (job := self._find(job_id)) is None or job.ticket != ticket:
            return False
        if job.state == "running" and job.run == run:
            job.error = error
            self._rows.put("traceback", job_id, traceback)
            if is_last:
                self._life.end(job, "failed", ticket)
            else:
                self._life.requeue(job, refund=False)
                self._order.save(job)
        return _progress_of(job)

    def postpone(self, job_id: str, ticket: str, wait: int) -> None:
        """Uncount the attempt, and let any worker take the job after `wait`."""
        if (job := self._find(job_id)) is not None and job.ticket == ticket:
            if job.state == "running":
                job.since = self._now + wait
                self._life.requeue(job, refund=True, stage=job.stage)
            self._life.let_go(job, wait, "postponed")

    def hand_back(self, job_id: str, ticket: str, wait: int, note: str) -> None:
        """Let any worker take the job, after `wait`."""
        if (job := self._find(job_id)) is not None and job.ticket == ticket:
            job.handed_back = note or job.handed_back
            self._life.let_go(job, wait, "waiting")

    def release(self, job_id: str, ticket: str) -> None:
        """The job's end has been published."""
        if (job := self._find(job_id)) is not None and job.ticket == ticket:
            job.holder, job.ticket, job.forget_at = "", "", self._life.forget_at
            self._order.move(job, "done")

    def renew(self, member: str, lease: int, evict: bool) -> list[list[Any]]:
        """The jobs that `member` holds. With `evict`, take back those whose leases have ended."""
        self._queue.members[member] = self._now + lease
        for other, until in sorted(self._queue.members.items()):
            if evict and until <= self._now:
                self.leave(other, True)
        held = self._order.first(f"member:{member}", EVERY)
        return [[job.id, job.ticket, job.state] for job in held]

    def leave(self, member: str, crashed: bool) -> None:
        """Take back all that `member` holds."""
        for job in self._order.first(f"member:{member}", EVERY):
            self._life.let_go(job, 0, "ready", crashed=crashed)
        self._queue.members.pop(member, None)

    def read(self, job_id: str, most_bytes: int) -> dict[str, Any] | None:
        """What users may know of a job, with its request unless that is over `most_bytes`."""
        return self._views([job], most_bytes)[0] if (job := self._find(job_id)) else None

    def part(self, job_id: str, name: str) -> str:
        return self._rows.get(name, job_id) or ""

    def newest(self, name: str, limit: int, before: str, most_bytes: int) -> list[dict[str, Any]]:
        """As `read`, for the last jobs of a set."""
        return self._views(self._order.first(name, limit, before, reverse=True), most_bytes)

    def count(self, name: str) -> int:
        return self._rows.rank(name, "~")

    def totals(self) -> dict[str, int]:
        """Sums over the last hour.

        `started` jobs had `waited`. `ended` jobs, of which some `failed`, took `attempts` and `ran`
        for so long; some job or other was running for `busy`.
        """
        return dict(sum(map(Counter, self._life.recent().values()), Counter()))

    def overview(self) -> dict[str, Any]:
        """The counts of unfinished jobs, and what workers have to see to."""
        oldest = self._order.first("state:queued", 1)
        return {
            **{state: self.count(f"state:{state}") for state in ("queued", "running", "delayed")},
            "oldest": self._now - oldest[0].since if oldest else 0,
            "paused": self._queue.paused,
            "unannounced": bool(self._order.first("ended", 1)),
        }

    def take_changed(self, ticket: str, lease: int, limit: int) -> list[Any]:
        """Jobs that `on_change` is to look at, and how long to wait for more."""
        taken = self._order.first("news", limit, f"{self._now + 1:014}")
        for job in taken:
            job.notifier_lease, job.stale, job.notify_at = ticket, False, self._now + lease
            self._order.save(job)
        # There may be no worker to expire jobs.
        times = self._queue.next_check, *(job.notify_at for job in self._order.first("news", 1))
        rows = map(list, zip(self._views(taken, EVERY), [j.notified for j in taken], strict=True))
        return [list(rows), self._time_until(min(filter(None, times), default=0))]

    def keep_notifying(self, job_id: str, ticket: str, lease: int) -> bool:
        """Renew the lease on a job that `on_change` has. False if it has been lost."""
        if (job := self._find(job_id)) is None or job.notifier_lease != ticket:
            return False
        job.notify_at = self._now + lease
        self._order.save(job)
        return True

    def notified(self, job_id: str, ticket: str, note: str, quiet: int, again: int) -> None:
        """Note what `on_change` has seen. Look `again` after so long, even with no change."""
        if (job := self._find(job_id)) is not None and job.notifier_lease == ticket:
            job.notifier_lease, job.notified, job.quiet_until = "", note, self._now + quiet
            job.notify_at = again and self._now + again
            if job.stale:
                self._life.changed(job)
            self._order.save(job)

    def last_notified(self, job_id: str, forget: bool) -> str:
        """The job's note. With `forget`, it is cleared, and `on_change` is called again."""
        if (job := self._find(job_id)) is not None and forget:
            job.notified, job.quiet_until = "", 0
            self._life.changed(job)
            self._order.save(job)
        return job.notified if job else ""

    def _store(self, job: JobEntry, key: str, request: str) -> None:
        self._rows.put("request", job.id, request)
        job.key, job.stored, job.forget_at, job.size = key, True, 0, len(request.encode())

    def _cancel(self, job: JobEntry) -> bool:
        if unfinished := self._life.is_kept(job) and job.state not in FINAL_STATES:
            self._life.end(job, "cancelled")
        return unfinished

    def _supersede(self, key: str) -> str:
        """Cancel a key's unfinished jobs, and give the newest of their requests, one a line."""
        jobs = [job for s in ("key", "later") for job in self._order.first(f"{s}:{key}", EVERY)]
        kept: list[str] = []
        size = 0
        for job in sorted(jobs, key=lambda job: -job.number):
            if self._cancel(job) and len(kept) < MOST_SUPERSEDED and size <= LARGEST_REQUEST:
                earlier = self.part(job.id, "superseded").split("\n") if job.superseded else []
                for request in [self.part(job.id, "request"), *reversed(earlier)]:
                    size += len(request.encode())
                    if not kept or (len(kept) < MOST_SUPERSEDED and size <= LARGEST_REQUEST):
                        kept.append(request)
                self._rows.put("superseded", job.id, None)
                job.superseded = False
                self._order.save(job)
        return "\n".join(reversed(kept))

    def _fits(self, job: JobEntry, per_owner: int) -> bool:
        """Whether its owner may have another job with a worker. If not, the job is parked."""
        if job.owner and 0 < per_owner <= len(self._order.first(f"held:{job.owner}", per_owner)):
            self._order.move(job, "parked")
        return job.pool == "ready"

    def _held(self, taken: list[tuple[JobEntry, Any]]) -> list[list[Any]]:
        self._rows.load(("request", job.id) for job, _ in taken)
        return [
            [
                *(job.id, self.part(job.id, "request"), job.since, job.attempts, job.crashes),
                *(job.handed_back, bool(job.owner), job.inputs, job.superseded, start),
            ]
            for job, start in taken
        ]

    def _time_until(self, moment: int) -> int:
        return moment and max(moment - self._now, 1)

    def _views(self, jobs: list[JobEntry], most_bytes: int) -> list[dict[str, Any]]:
        parts = [
            {"result": j.state == "done", "traceback": j.error, "request": j.size <= most_bytes}
            for j in jobs
        ]
        pairs = list(zip(jobs, parts, strict=True))
        self._rows.load((name, job.id) for job, has in pairs for name in has if has[name])
        views = []
        for job, has in pairs:
            has_place = job.state == "queued" and job.pool not in NOT_DUE
            view = {name: getattr(job, name) for name in SHOWN}
            view |= {name: self.part(job.id, name) if has[name] else "" for name in has}
            view["position"] = self._order.position(job) if has_place else -1
            # While inputs are being followed up, each look at the job moves that work on.
            check_at = (
                1 if job.pool == "dependent" and self._queue.next_check == 1 else job.check_at
            )
            views.append(view | {"now": self._now, "check_in": self._time_until(check_at)})
        return views


def _is_whole(job: JobEntry | None) -> bool:
    """An earlier release could leave a job half submitted, with no request."""
    return job is not None and (bool(job.pool) or job.state != "queued")


def _progress_of(job: JobEntry, waited: int | bool = False) -> list[Any]:
    return [job.state, job.attempts, job.error, waited]
