"""What the person who waits, and the person who operates, get to know."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

State = Literal["queued", "running", "done", "failed", "cancelled", "expired"]

FINAL_STATES = frozenset({"done", "failed", "cancelled", "expired"})


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job at one moment.

    A job that waits for its delay or for those of its `after` is queued, with no position. So is
    one that waits after a `RetryLater`, which keeps its `stage`. A position grows if a job comes in
    front. It counts jobs that wait for their key or for `max_per_owner`, though those may be
    passed.

    Attributes:
        state: One of queued and running, or the final done, failed, cancelled and expired.
        stage: What this attempt last gave to `Job.progress`.
        attempts: How many have begun. One that a shutdown cut short is not counted.
        position: How many queued jobs are ahead; None unless it is queued and due.
        eta: Seconds until it is done, at the last hour's rate of work; None if that is unknown.
        result: What the worker returned, once it is done.
        error: Why its last attempt failed.
        owner: As it was submitted, as text.
        priority: As it was submitted.
        request: As it was submitted. In a list of jobs, one of over 64 KiB is None.
        key: As it was submitted.
        submitted_at: By the store's clock, in UTC, as the other times are.
        started_at: When its latest attempt began.
        ended_at: When it reached its final state.
        due_at: When its delay ends, or its next attempt is due.
        worker: The host and the process of its latest attempt.
        traceback: That of `error`, without local variables, and cut to about 8,000 characters.
    """

    id: str
    state: State
    stage: str | None
    attempts: int
    position: int | None
    eta: float | None
    result: Any
    error: str | None
    owner: str | None = None
    priority: int = 0
    request: Any = None
    key: str | None = None
    submitted_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    due_at: datetime | None = None
    worker: str | None = None
    traceback: str | None = None


@dataclass(frozen=True, slots=True)
class JobStats:
    """A queue at one moment. The means cover the last hour, and are None if it had no jobs.

    Attributes:
        queued: Jobs waiting for a worker. Those that are not due yet are left out.
        running: Jobs that a worker has taken.
        waiting_time: The mean seconds from submit to first start.
        failed_share: Of the jobs that ran to an end, the share that failed.
        retries_per_job: Their mean number of attempts after the first.
        paused: Why intake is paused, if it is.
    """

    queued: int
    running: int
    waiting_time: float | None
    failed_share: float | None
    retries_per_job: float | None
    paused: str | None
