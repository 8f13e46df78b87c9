"""What a queue needs of the place that keeps its jobs' state.

    queued -> running -> done | failed
      |  ^-------'|
      '-> expired '-> cancelled (also from queued)

Each method is one atomic step, and a final state is never changed. It is kept for `keep_for` from
when a worker has seen it, since until then the job's message is still in the queue.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from headrace.jobs._status import State

BUCKET_SECONDS = 300
BUCKETS = 12

WORKER_DIED = "its worker died, or lost its lease, during the last attempt"
NEVER_RAN = "middleware acked it without letting it run"

Outcome = Literal["done", "failed", "retry", "refund"]
"""How an attempt ended. After "retry" and "refund" the job is queued; "refund" uncounts it."""

Tally = Mapping[str, float]
"""Sums over the last hour. `started` jobs had `waited` seconds. `ended` jobs, of which some
`failed`, took `attempts` and `ran` for some seconds; some job or other was running for `busy`."""


@dataclass(frozen=True, slots=True)
class Record:
    """A job's state.

    Attributes:
        ahead: How many queued jobs were submitted before it.
        ran_for: Seconds since its latest attempt began.
        expires_in: Seconds until its ttl is over, if it has one and has never started.
    """

    state: State
    attempts: int
    error: str | None = None
    stage: str | None = None
    result: bytes | None = None
    ahead: int = 0
    ran_for: float = 0.0
    expires_in: float | None = None


class Store(Protocol):
    """Keeps the state of one queue's jobs."""

    async def create(self, job_id: str, ttl: float | None) -> bool:
        """Note a job unless it is known, and say whether its message has yet to be sent.

        Raises `IntakePaused`. A job that is never confirmed is forgotten after `keep_for`.
        """

    async def confirm(self, job_id: str) -> None:
        """Note that a job's message has been sent."""

    async def claim(self, job_id: str, uuid: str, run: str, max_attempts: int) -> Record | None:
        """Begin the attempt named `run`, unless the job has ended or must end now.

        The first message to claim a job is its only one: for any other `uuid` this gives None.
        """

    async def progress(self, job_id: str, run: str, stage: str) -> None:
        """Set the stage, if `run` is still the job's attempt."""

    async def finish(self, job_id: str, run: str, outcome: Outcome, detail: bytes) -> Record | None:
        """End an attempt with its result or error. Only "done" counts from a superseded one."""

    async def cancel(self, job_id: str) -> bool | None:
        """Whether this ended the job; None if it is unknown."""

    async def read(self, job_id: str) -> tuple[Record, Tally] | None:
        """A job's state, with the queue's recent work."""

    async def overview(self) -> tuple[int, int, str | None, Tally]:
        """The numbers queued and running, why intake is paused, and the recent work."""

    async def set_paused(self, reason: str | None) -> None:
        """Pause intake, or with None resume it."""

    def listening(
        self, channel: Literal["changes", "interrupts"], callback: Callable[[str | None], None]
    ) -> AbstractAsyncContextManager[None]:
        """Have `callback` called with the id of each job that changes, or ends under its worker.

        It gets None when some may have been missed, and may be called from any thread.
        """

    async def aclose(self) -> None:
        """Let go of any connections of its own."""
