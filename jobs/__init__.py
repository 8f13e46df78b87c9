"""Background jobs that people can watch and cancel."""

from headrace.jobs._errors import IntakePaused, JobError, UnknownJob
from headrace.jobs._queue import JobQueue
from headrace.jobs._status import JobStats, JobStatus
from headrace.jobs._worker import Job

__all__ = ["IntakePaused", "Job", "JobError", "JobQueue", "JobStats", "JobStatus", "UnknownJob"]
