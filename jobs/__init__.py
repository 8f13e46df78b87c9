"""Background jobs that people can watch and cancel."""

from headrace.jobs._errors import IntakePaused, JobError, UnknownJob
from headrace.jobs._job import Job
from headrace.jobs._queue import JobQueue, queues
from headrace.jobs._status import JobStats, JobStatus

__all__ = [
    "IntakePaused",
    "Job",
    "JobError",
    "JobQueue",
    "JobStats",
    "JobStatus",
    "UnknownJob",
    "queues",
]
