"""What a job queue raises."""

from headrace import HeadraceError
from headrace.jobs._status import JobStatus


class IntakePaused(HeadraceError):
    """The queue takes no new jobs for now. `reason` is what `pause_intake` was given."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class UnknownJob(HeadraceError, LookupError):
    """No such job was submitted, or it ended more than `keep_for` seconds ago."""


class JobError(HeadraceError):
    """A job ended without a result. `status` says how."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        status = self.status
        return f"job {status.id} {status.state}" + (f": {status.error}" if status.error else "")
