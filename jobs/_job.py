"""What a worker's function knows of its job."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from headrace import BrokerError
from headrace.jobs._status import JobStatus
from headrace.lowlevel import check_name


class Job:
    """What a worker function knows of its job. The queue makes it.

    Attributes:
        id: What `submit` returned.
        attempt: 1 for the first, crashes included.
        inputs: The final status of each job of its `after`, in order.
        superseded: The requests of the jobs that it replaced, oldest first, up to 100.
        cancelled: For clean-up: True if the job was cancelled, False if only this attempt ends.
    """

    __slots__ = ("id", "attempt", "inputs", "superseded", "cancelled", "_report")

    def __init__(self, job_id: str, report: Callable[[str], Awaitable[None]]) -> None:
        self.id = job_id
        self.attempt = 0
        self.inputs: Sequence[JobStatus] = []
        self.superseded: Sequence[Any] = []
        self.cancelled = False
        self._report = report

    async def progress(self, stage: str) -> None:
        """Tell those who wait what is being done now. In an outage, the job just goes on."""
        check_name("stage", stage)
        with suppress(BrokerError):
            await self._report(stage)
