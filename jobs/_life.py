"""A job's changes of state, and those that time and other jobs bring about. No I/O of its own.

    queued -> running -> done | failed
      |  ^-------'|
      '-> expired '-> cancelled (also from queued)

A final state is never changed. `_life.lua` mirrors this file.
"""

from typing import Literal

from headrace.jobs._entries import PAGE, JobEntry, Pool
from headrace.jobs._order import JobOrder, Rows
from headrace.jobs._status import FINAL_STATES, State

BUCKET, BUCKETS = 300_000, 12
MOST_AT_ONCE = 500  # jobs that one call sweeps, skips or admits, so that it stays short
ROUND_COST = 10  # Each further look at the set "checks" counts as so many jobs.
FORGET_GRAIN = 10_000  # Jobs are forgotten in groups, up to so many milliseconds late.


class Life:
    """Changes jobs at the moment `now`."""

    def __init__(self, rows: Rows, order: JobOrder, now: int, keep_for: int) -> None:
        self._rows, self._queue, self._order, self._now = rows, rows.queue, order, now
        grain = max(min(keep_for // 100, FORGET_GRAIN), 1)
        self.forget_at = -(-(now + keep_for) // grain) * grain
        self._budget = MOST_AT_ONCE

    def find(self, job_id: str) -> JobEntry | None:
        job = self._order.get(job_id)
        return job if job is not None and self.is_kept(job) else None

    def is_kept(self, job: JobEntry) -> bool:
        """Expire or forget a job whose time has come."""
        if 0 < job.deadline <= self._now:
            self.end(job, "expired")
        if 0 < job.forget_at <= self._now:
            if not (job.pins or job.follow_up):
                self._order.forget(job)
                return False
            job.forget_at = self.forget_at
            self._order.save(job)
        return True

    def enter(self, job: JobEntry) -> None:
        """Have a job join the queue, at once or after its delay."""
        self.changed(job)
        if job.since > self._now:
            job.due = job.since
            self._order.move(job, "delayed")
        else:
            self._order.join(job)

    def start(self, job: JobEntry, run: str) -> int | Literal[False]:
        """Returns for how long the job has waited, if this is its first start."""
        waited = False if job.started else self._now - job.since
        if not job.started:
            self._count(started=1, waited=waited)
        if job.state == "running":
            job.stage = ""
        job.state, job.run, job.started, job.deadline = "running", run, self._now, 0
        job.attempts, job.worker = job.attempts + 1, job.holder
        self.changed(job)
        return waited

    def requeue(self, job: JobEntry, *, refund: bool, stage: str = "") -> None:
        job.state, job.stage, job.attempts = "queued", stage, job.attempts - refund
        self.changed(job)

    def let_go(self, job: JobEntry, wait: int, pool: Pool, *, crashed: bool = False) -> None:
        """Take a job from its worker. It spends `wait` in `pool`."""
        job.holder, job.ticket, job.crashes = "", "", job.crashes + crashed
        if job.state in FINAL_STATES:
            return self._order.move(job, "ended")
        if job.state == "running" and job.run and not crashed:
            self.requeue(job, refund=True)
        job.run, job.due = "", wait and self._now + wait
        self.changed(job)
        return self._order.move(job, pool if wait else "ready")

    def end(self, job: JobEntry, state: State, ticket: str = "") -> None:
        """A held job keeps its key and its owner's slot, unless it is its holder that ends it."""
        if job.started and state in ("done", "failed"):
            busy = self._now - max(job.started, self._queue.last_end)
            self._count(ended=1, attempts=job.attempts, failed=int(state == "failed"))
            self._count(ran=self._now - job.started, busy=busy)
            self._queue.last_end = self._now
        self._order.end_turn(job, served=False)
        job.state, job.ended, job.due, job.deadline = state, self._now, 0, 0
        job.awaits, job.follow_up = "", bool(job.pins or job.inputs)
        self.changed(job)
        if ticket and ticket == job.ticket:
            return self._order.move(job, "announcing")
        self._order.events["work"]["ended"] = None
        return self._order.move(job, job.pool if job.pool in ("", "held") else "ended")

    def changed(self, job: JobEntry) -> None:
        """Have watchers and `on_change` look at a job. Save it afterwards."""
        self._order.events["changes"][job.id] = None
        if job.notifier_lease:
            job.stale = True
        elif job.stored:
            at = self._now if job.state in FINAL_STATES else max(self._now, job.quiet_until)
            job.notify_at = min(job.notify_at or at, at)

    def sweep(self) -> None:
        """See to the jobs whose time has come, as far as this call's budget goes."""
        queue, order = self._queue, self._order
        while self._budget > 0 and 0 < queue.next_check <= self._now:
            for job in order.first("checks", self._budget, f"{self._now + 1:014}"):
                if self._budget <= 0:
                    break
                self._budget -= self._follow_up(job) if job.follow_up else self._wake(job)
            self._budget -= ROUND_COST
            queue.next_check = sum(job.check_at for job in order.first("checks", 1))
        if 0 < queue.next_check <= self._now:
            order.events["work"]["ready"] = None

    def recent(self) -> dict[str, dict[str, int]]:
        """The last hour's sums, for each five minutes."""
        oldest = self._now // BUCKET - BUCKETS
        return {b: sums for b, sums in self._queue.tallies.items() if int(b) > oldest}

    def _wake(self, job: JobEntry) -> int:
        if self.is_kept(job) and 0 < job.due <= self._now:
            if job.pool == "delayed":
                self.enter(job)
            else:
                job.due = 0
                self.changed(job)
                self._order.move(job, "ready")
        return 1

    def _follow_up(self, job: JobEntry) -> int:
        """Do a page of the work that `after` makes, and return how many jobs that touched.

        A job's `cursor` passes over its inputs three times: to pin them, so that they are kept; to
        wait for each in turn; and once the job has ended, to unpin them.
        """
        order, has_ended, count = self._order, job.state in FINAL_STATES, job.inputs
        if has_ended and job.pins and (waiting := order.first(f"after:{job.id}", PAGE)):
            for other in waiting:
                other.awaits, other.follow_up = "", True
                order.save(other)
            return len(waiting)
        if has_ended and count <= job.cursor < 2 * count:
            job.cursor = 2 * count
        if job.cursor == 3 * count:
            job.follow_up = False
            order.save(job)
            return 1
        lap, index = divmod(job.cursor, count)
        ids = self._rows.get(f"after{index // PAGE}", job.id).split("\n")[index % PAGE :]
        self._rows.load(("job", each) for each in ids)
        if lap == 1:
            return self._wait_for(job, ids)
        for pinned in filter(None, map(order.get, ids)):
            pinned.pins = max(pinned.pins + 1 - lap, 0)
            order.save(pinned)
        job.cursor += len(ids)
        order.save(job)
        return len(ids)

    def _wait_for(self, job: JobEntry, ids: list[str]) -> int:
        for seen, job_id in enumerate(ids, 1):
            state = other.state if (other := self._order.get(job_id)) else "unknown"
            if state in ("queued", "running"):
                job.awaits, job.follow_up = job_id, False
                self._order.save(job)
                return seen
            if state != "done":
                job.error = f"it was to run after job {job_id}, whose state is {state}"
                self.end(job, "failed")
                return seen
            job.cursor += 1
        if job.cursor == 2 * job.inputs:
            job.follow_up, job.since = False, max(job.since, self._now)
            self.enter(job)
        else:
            self._order.save(job)
        return len(ids)

    def _count(self, **amounts: int) -> None:
        if (bucket := str(self._now // BUCKET)) not in self._queue.tallies:
            self._queue.tallies = self.recent() | {bucket: {}}
        sums = self._queue.tallies[bucket]
        for name, amount in amounts.items():
            sums[name] = sums.get(name, 0) + amount
