"""A call of a task as a job's request, and the `TaskResult` that a job's status stands for."""

import re
import sys
from datetime import datetime
from importlib import import_module
from typing import Any

import msgspec
from django.apps import apps
from django.conf import settings
from django.utils import timezone

from headrace import Reject
from headrace.integrations.django._api import base
from headrace.jobs import JobStatus

_STATUSES = {"queued": "READY", "running": "RUNNING", "done": "SUCCESSFUL"}
_STORED_CLASS = re.compile(r"\[([\w.<>]+)\]")


class Call(msgspec.Struct):
    """The stored request."""

    task: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    priority: int = 0
    enqueued_at: datetime | None = None
    run_after: datetime | None = None
    version: int = 1

    def find_task(self, backend: str, queue: str) -> Any:
        """The task with this call's options. Raises `Reject` for what is no task."""
        module, _, name = self.task.rpartition(".")
        task = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        # Importing runs code, so a request may not name just any module.
        if task is None and (module in sys.modules or _is_in_project(module)):
            try:  # It also waits for another thread that is importing the module.
                task = vars(import_module(module)).get(name)
            except ImportError as error:
                raise Reject(f"the task {self.task!r} cannot be imported: {error}") from error
        if not isinstance(task, base.Task):
            raise Reject(
                f"{self.task!r} is not a task: it needs @task, and a module that is in an "
                "installed app or is imported by one"
            )
        options = self.priority, queue, self.run_after, backend
        if (task.priority, task.queue_name, task.run_after, task.backend) == options:
            return task
        return task.using(
            priority=self.priority, queue_name=queue, run_after=self.run_after, backend=backend
        )

    def result(self, task: Any, result_id: str, status: str = "READY", **known: Any) -> Any:
        """A `TaskResult` for this call."""
        started_at = known.pop("started_at", None)
        return base.TaskResult(
            **{"finished_at": None, "errors": [], "worker_ids": [], **known},
            task=task,
            id=result_id,
            status=base.TaskResultStatus(status),
            enqueued_at=self.enqueued_at,
            started_at=started_at,
            last_attempted_at=started_at,
            args=self.args,
            kwargs=self.kwargs,
            backend=task.backend,
        )


def result_of(job: JobStatus, backend: str, queue: str) -> Any:
    """The `TaskResult` of a job. Raises `Reject` if that is no call of a task."""
    try:
        call = msgspec.convert(job.request, Call)
    except msgspec.ValidationError as error:
        raise Reject(f"the job is not a call of a task: {error}") from None
    status, errors = _STATUSES.get(job.state, "FAILED"), []
    if status == "FAILED" or job.error:
        named = _STORED_CLASS.search((job.error or "").partition(" raised ")[0])
        path = named[1] if named else "headrace.jobs.JobError"
        text = job.traceback or job.error or f"The task was {job.state}."
        errors.append(base.TaskError(exception_class_path=path, traceback=text))
    result = call.result(
        call.find_task(backend, queue),
        job.id,
        status,
        started_at=_as_django_would(job.started_at),
        finished_at=_as_django_would(job.ended_at),
        errors=errors,
        worker_ids=[job.worker or ""] * job.attempts,
    )
    return updated(result, _return_value=job.result)


def updated(result: Any, **changes: object) -> Any:
    """Change a `TaskResult`, which is frozen to all but its backend."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def failure(error: BaseException) -> Reject:
    """What fails a job, and stores the error's class for `result_of`."""
    return Reject(f"[{class_path(error)}] raised by the task: {error}")


def _as_django_would(time: datetime | None) -> datetime | None:
    return time if time is None or settings.USE_TZ else timezone.make_naive(time)


def _is_in_project(module: str) -> bool:
    project = (getattr(settings, "SETTINGS_MODULE", None) or "").partition(".")[0]
    packages = [project, *(app.name for app in apps.get_app_configs())]
    is_inside = any(package and f"{module}.".startswith(f"{package}.") for package in packages)
    return is_inside and "__main__" not in module
