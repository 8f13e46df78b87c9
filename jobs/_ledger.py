"""The steps of a job's life. No I/O of its own.

    queued -> running -> done | failed
      |  ^-------'|
      '-> expired '-> cancelled (also from queued)

A final state is never changed. Steps take and give only text, whole numbers, booleans, lists and
dicts, with False for nothing, since `_ledger.lua` mirrors this file.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from headrace.jobs._entries import JobEntry
from headrace.jobs._line import Line, Shelf
from headrace.jobs._status import FINAL_STATES, State
from headrace.jobs._store import ACK, ADMIT, HOLD, Step

BUCKET, BUCKETS = 300_000, 12
MOST_AT_ONCE = 500  # jobs that one step sweeps, skips or announces, so that it stays short
EVERY = 2**31 - 1
LONGEST_UNREAD = 30 * 86_400_000  # After that, a job's message is taken to have been trimmed.

WORKER_DIED = "its worker died, or lost its lease, during the last attempt"
NEVER_RAN = "middleware acked it without letting it run"

Reply = list[Any] | Literal[False]


class Ledger:
    """Takes steps at the moment `now`. The caller makes them atomic, and passes on `events`."""

    def __init__(self, shelf: Shelf, now: int, keep_for: int) -> None:
        self._shelf, self._queue, self._line = shelf, shelf.queue, Line(shelf)
        self._now, self._keep_for = now, keep_for
        self.events = self._line.events
        self._sweep()

    def run(self, steps: Sequence[Step]) -> list[Any]:
        """The replies of the methods that the steps name."""
        replies = [getattr(self, name)(*arguments) for name, *arguments in steps]
        return [False if reply is None else reply for reply in replies]

    def create(self, job_id: str, owner: str, priority: int, delay: int, ttl: int) -> bool | str:
        """Note a job unless it is known. Whether its message is yet to be sent, or why not now."""
        if (job := self._find(job_id)) is None:
            if self._queue.paused:
                return self._queue.paused
            job = JobEntry(job_id, self._line.next_number(), self._now + delay)
            job.owner, job.priority, job.deadline = owner, priority, ttl and job.since + ttl
            job.forget_at = self._now + self._keep_for  # unless it is admitted
            self._line.save(job)
        return not job.pool and job.state == "queued"

    def admit(self, job_id: str, request: str, key: str, _from_topic: bool) -> None:
        """A job's message is in the topic. The job runs with the first that is admitted."""
        job = self._find(job_id) or JobEntry(job_id, self._line.next_number(), self._now)
        if job.stored:
            return
        self._shelf.requests[job_id], job.key, job.stored, job.forget_at = request, key, True, 0
        self._shelf.numbers[f"message:{job_id}"] = ACK if job.since > self._now else HOLD
        self._changed(job)
        if job.state in FINAL_STATES:
            self.events["work"]["ended"] = None
            self._line.move(job, "ended")
        elif job.since > self._now:
            job.due = job.since
            self._line.move(job, "delayed")
        else:
            self._line.join(job)

    def check_messages(self, job_ids: list[str], hurry: bool) -> list[int]:
        """What to do with each job's message. In a `hurry`, none is held until its job ends."""
        verdicts = []
        for job_id in job_ids:
            if not (verdict := self._shelf.numbers.get(name := f"message:{job_id}")):
                verdict = ACK if (job := self._find(job_id)) and job.stored else ADMIT
            elif hurry or verdict == ACK:
                self._shelf.numbers.pop(name, None)
                verdict = ACK
            verdicts.append(verdict)
        return verdicts

    def cancel(self, job_id: str) -> Reply:
        """Whether this ended the job."""
        if (job := self._find(job_id)) is None:
            return False
        if unfinished := job.state not in FINAL_STATES:
            self._end(job, "cancelled")
        return [unfinished]

    def pause(self, reason: str) -> None:
        self._queue.paused = reason

    def take(
        self, member: str, lease: int, ticket: str, limit: int, per_owner: int, max_attempts: int
    ) -> list[Any]:
        """The next jobs, and how long to wait for more. With `max_attempts`, start them too."""
        self._queue.members[member] = self._now + lease
        line, skipped = self._line, 0
        taken: list[list[Any]] = []
        while len(taken) < limit and (ready := line.first("ready", limit - len(taken) + skipped)):
            if skipped >= MOST_AT_ONCE:
                return [taken, 1]
            readied = line.readied
            for job in ready:
                if len(taken) == limit or readied != line.readied:
                    break
                if self._is_kept(job) and job.pool == "ready" and self._has_room(job, per_owner):
                    line.end_turn(job, served=True)
                    starts = job.attempts < max_attempts
                    waited = self._start(job, ticket) if starts else False
                    taken.append([*self._hold(job, "held", member, ticket), starts, waited])
                else:
                    skipped += 1
        return [taken, self._time_until(self._queue.next_check)]

    def take_ended(self, member: str, lease: int, ticket: str) -> list[list[Any]]:
        """Jobs whose end has yet to be published."""
        self._queue.members[member] = self._now + lease
        ended = self._line.first("ended", MOST_AT_ONCE // 10)
        return [[*self._hold(job, "announcing", member, ticket), False, False] for job in ended]

    def claim(self, job_id: str, ticket: str, run: str, max_attempts: int) -> Reply:
        """Begin an attempt, unless the job has ended or must end now. False if it is another's."""
        if (job := self._find(job_id)) is None or job.ticket != ticket:
            return False
        waited: int | bool = False
        if job.state not in FINAL_STATES and job.run != run:
            if job.attempts >= max_attempts:
                job.error = WORKER_DIED if job.state == "running" else job.error or NEVER_RAN
                self._end(job, "failed", ticket)
            else:
                waited = self._start(job, run)
                self._line.save(job)
        return [job.state, job.attempts, job.error, waited]

    def progress(self, job_id: str, run: str, stage: str) -> None:
        """Set the stage, if `run` is still the job's attempt."""
        if (job := self._find(job_id)) is not None and job.state == "running" and job.run == run:
            job.stage = stage
            self._changed(job)
            self._line.save(job)

    def finish(self, job_id: str, detail: str, outcome: str, ticket: str, run: str) -> Reply:
        """End an attempt as "done", "failed", "retry", or "refund", which uncounts it.

        `detail` is the result or the error. Only "done" counts from an attempt that was superseded.
        """
        if (job := self._find(job_id)) is None:
            return False
        if outcome == "done" and job.state not in FINAL_STATES:
            self._shelf.results[job_id], job.error = detail, ""
            self._end(job, "done", ticket)
        elif job.state == "running" and job.run == run and job.ticket == ticket:
            job.error = detail or job.error
            if outcome == "failed":
                self._end(job, "failed", ticket)
            else:
                self._requeue(job, refund=outcome == "refund")
                self._line.save(job)
        return job.ticket == ticket and [job.state, job.attempts, job.error, False]

    def release(self, job_id: str, ticket: str) -> None:
        """The job's end has been published."""
        if (job := self._find(job_id)) is not None and job.ticket == ticket:
            job.holder, job.ticket, job.forget_at = "", "", self._now + self._keep_for
            self._line.move(job, "done")
            if self._shelf.numbers.get(name := f"message:{job_id}"):
                self._shelf.numbers[name] = ACK

    def hand_back(self, job_id: str, ticket: str, wait: int, note: str) -> None:
        """Let any worker take the job, after `wait`."""
        if (job := self._find(job_id)) is not None and job.ticket == ticket:
            job.handed_back = note or job.handed_back
            self._let_go(job, wait, crashed=False)

    def renew(self, member: str, lease: int, evict: bool) -> list[list[Any]]:
        """The jobs that `member` holds. With `evict`, take back those whose leases have ended."""
        self._queue.members[member] = self._now + lease
        for other, until in sorted(self._queue.members.items()):
            if evict and until <= self._now:
                self.leave(other, True)
        held = self._line.first(f"member:{member}", EVERY)
        return [[job.id, job.ticket, job.state in FINAL_STATES] for job in held]

    def leave(self, member: str, crashed: bool) -> None:
        """Take back all that `member` holds."""
        for job in self._line.first(f"member:{member}", EVERY):
            self._let_go(job, 0, crashed=crashed)
        self._queue.members.pop(member, None)

    def read(self, job_id: str) -> dict[str, Any] | None:
        """What users may know of a job."""
        job = self._find(job_id)
        return None if job is None else self._view(job)

    def request(self, job_id: str) -> str | None:
        return self._shelf.requests.get(job_id)

    def newest(self, name: str, limit: int) -> list[dict[str, Any]]:
        """As `read`, for the last jobs of a set."""
        return [self._view(job) for job in self._line.first(name, limit, reverse=True)]

    def tally(self) -> dict[str, int]:
        """Sums over the last hour.

        `started` jobs had `waited`. `ended` jobs, of which some `failed`, took `attempts` and `ran`
        for so long; some job or other was running for `busy`.
        """
        return dict(sum(map(Counter, self._recent().values()), Counter()))

    def overview(self) -> dict[str, Any]:
        """The queue's counts. Only Redis can have jobs that are `awaited`."""
        oldest = self._line.first("state:queued", 1)
        return {
            **{s: self._shelf.rank(f"state:{s}", "~") for s in ("queued", "running", "delayed")},
            "oldest": self._now - oldest[0].since if oldest else 0,
            "paused": self._queue.paused,
            "unannounced": bool(self._line.first("ended", 1)),
            "awaited": False,
        }

    def take_news(self, ticket: str, lease: int, limit: int) -> list[Any]:
        """Jobs that `on_change` is to look at, and how long to wait for more."""
        taken: list[list[Any]] = []
        next_look = self._queue.next_check  # There may be no worker to expire jobs.
        for job in self._line.first("news", limit):
            if job.news_at > self._now:
                next_look = min(next_look or job.news_at, job.news_at)
                break
            job.teller, job.stale, job.news_at = ticket, False, self._now + lease
            self._line.save(job)
            taken.append([self._view(job), self._shelf.requests.get(job.id), job.shown])
        return [taken, self._time_until(next_look)]

    def keep_news(self, job_id: str, ticket: str, lease: int) -> bool:
        """Renew the lease on a job that is being shown. False if it has been lost."""
        if (job := self._find(job_id)) is None or job.teller != ticket:
            return False
        job.news_at = self._now + lease
        self._line.save(job)
        return True

    def told(self, job_id: str, ticket: str, shown: str, quiet: int, again: int) -> None:
        """Note what was shown. Look `again` after so long, even with no change."""
        if (job := self._find(job_id)) is not None and job.teller == ticket:
            job.teller, job.shown, job.quiet_until = "", shown, self._now + quiet
            job.news_at = again and self._now + again
            if job.stale:
                self._changed(job)
            self._line.save(job)

    def _has_room(self, job: JobEntry, per_owner: int) -> bool:
        """If its owner has not, the job is parked."""
        if job.owner and 0 < per_owner <= len(self._line.first(f"held:{job.owner}", per_owner)):
            self._line.move(job, "parked")
        return job.pool == "ready"

    def _hold(
        self, job: JobEntry, pool: Literal["held", "announcing"], member: str, ticket: str
    ) -> list[Any]:
        job.holder, job.ticket = member, ticket
        self._line.move(job, pool)
        request = self._shelf.requests.get(job.id)
        return [job.id, request, job.since, job.attempts, job.crashes, job.handed_back]

    def _start(self, job: JobEntry, run: str) -> int | Literal[False]:
        """For how long the job has waited, if this is its first start."""
        waited = False if job.started else self._now - job.since
        if not job.started:
            self._count(started=1, waited=waited)
        job.state, job.run, job.started, job.stage, job.deadline = "running", run, self._now, "", 0
        job.attempts += 1
        self._changed(job)
        return waited

    def _requeue(self, job: JobEntry, *, refund: bool) -> None:
        job.state, job.stage, job.attempts = "queued", "", job.attempts - refund
        self._changed(job)

    def _let_go(self, job: JobEntry, wait: int, *, crashed: bool) -> None:
        job.holder, job.ticket, job.crashes = "", "", job.crashes + crashed
        if job.state in FINAL_STATES:
            return self._line.move(job, "ended")
        if job.state == "running" and job.run and not crashed:
            self._requeue(job, refund=True)
        job.run, job.due = "", wait and self._now + wait
        return self._line.move(job, "waiting" if wait else "ready")

    def _end(self, job: JobEntry, state: State, ticket: str = "") -> None:
        """A job that a worker holds keeps its key and its owner's slot until that lets go."""
        if job.started and state in ("done", "failed"):
            busy = self._now - max(job.started, self._queue.last_end)
            self._count(ended=1, attempts=job.attempts, failed=int(state == "failed"))
            self._count(ran=self._now - job.started, busy=busy)
            self._queue.last_end = self._now
        if not ticket or ticket != job.ticket:
            self.events["work"]["ended"] = None
        self._line.end_turn(job, served=False)
        job.state, job.due, job.deadline = state, 0, 0
        self._changed(job)
        self._line.move(job, job.pool if job.pool in ("", "held") else "ended")

    def _changed(self, job: JobEntry) -> None:
        self.events["changes"][job.id] = None
        if job.teller:
            job.stale = True
        elif job.stored:
            at = self._now if job.state in FINAL_STATES else max(self._now, job.quiet_until)
            job.news_at = min(job.news_at or at, at)

    def _sweep(self) -> None:
        if not 0 < self._queue.next_check <= self._now:
            return
        for job in self._line.first("checks", MOST_AT_ONCE):
            if job.check_at > self._now:
                break
            if self._is_kept(job) and 0 < job.due <= self._now:
                if job.pool == "delayed":
                    self._changed(job)
                    self._line.join(job)
                else:
                    job.due = 0
                    self._line.move(job, "ready")
        self._queue.next_check = sum(job.check_at for job in self._line.first("checks", 1))

    def _find(self, job_id: str) -> JobEntry | None:
        job = self._line.get(job_id)
        return job if job is not None and self._is_kept(job) else None

    def _is_kept(self, job: JobEntry) -> bool:
        """Expire or forget a job whose time has come."""
        if 0 < job.deadline <= self._now:
            self._end(job, "expired")
        if 0 < job.forget_at <= self._now:
            # A message that came after its job was forgotten would be taken for a new job.
            is_unread = self._shelf.numbers.get(f"message:{job.id}")
            if not is_unread or job.since + LONGEST_UNREAD < self._now:
                self._line.forget(job)
                return False
            job.forget_at = self._now + self._keep_for
            self._line.save(job)
        return True

    def _count(self, **amounts: int) -> None:
        if (bucket := str(self._now // BUCKET)) not in self._queue.tallies:
            self._queue.tallies = self._recent() | {bucket: {}}
        tally = self._queue.tallies[bucket]
        for name, amount in amounts.items():
            tally[name] = tally.get(name, 0) + amount

    def _recent(self) -> dict[str, dict[str, int]]:
        oldest = self._now // BUCKET - BUCKETS
        return {b: tally for b, tally in self._queue.tallies.items() if int(b) > oldest}

    def _time_until(self, moment: int) -> int:
        return moment and max(moment - self._now, 1)

    def _view(self, job: JobEntry) -> dict[str, Any]:
        fields = (
            "id",
            "number",
            "since",
            "state",
            "stage",
            "attempts",
            "error",
            "owner",
            "priority",
        )
        in_line = job.state == "queued" and job.pool != "delayed"
        return {name: getattr(job, name) for name in fields} | {
            "position": self._line.position(job) if in_line else -1,
            "result": self._shelf.results.get(job.id) if job.state == "done" else "",
            "ran_for": self._now - (job.started or self._now),
            "due_in": self._time_until(job.due),
            "check_in": self._time_until(job.check_at),
        }
