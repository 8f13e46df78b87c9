"""What a worker's function knows of its job."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from headrace.jobs._status import JobStatus
from headrace.lowlevel import check_name


class Job:
    """What a worker function knows of its job. The queue makes it.

    The jobs in `inputs` are kept until this one ends. Their requests are left out if over 64 KiB.

    Attributes:
        id: What `submit` returned.
        attempt: 1 for the first, crashes included.
        inputs: The final status of each job of its `after`, in order.
        superseded: The requests of the jobs that it replaced, oldest first, up to 100.
        cancelled: For clean-up: True if the job was cancelled, False if only this attempt ends.
    """

    __slots__ = ("id", "attempt", "inputs", "superseded", "cancelled", "relay")
    handler_argument = True

    def __init__(self, job_id: str, relay: Callable[[str], Awaitable[None]]) -> None:
        self.id = job_id
        self.attempt = 0
        self.inputs: Sequence[JobStatus] = []
        self.superseded: Sequence[Any] = []
        self.cancelled = False
        self.relay = relay

    async def progress(self, stage: str) -> None:
        """Tell those who wait what is being done now. In an outage, the job just goes on."""
        check_name("stage", stage)
        await self.relay(stage)

    def __getstate__(self) -> dict[str, Any]:
        """For a worker process, which gives its copy a `relay` of its own."""
        return {name: getattr(self, name) for name in self.__slots__ if name != "relay"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
