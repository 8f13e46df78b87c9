"""The backend for Django's tasks: each queue is a `JobQueue`, and each task a job."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from uuid import uuid4

from asgiref.sync import async_to_sync
from django.apps import apps
from django.core.checks import Error
from django.db import connections, transaction
from django.utils import timezone

from headrace import ArgumentError, ArgumentTypeError, Message, Reject, blocking
from headrace.integrations.django._api import backends, exceptions, signals
from headrace.integrations.django._bus import APP, JoinedSqlite, Options
from headrace.integrations.django._calls import Call, result_of
from headrace.jobs import JobQueue, UnknownJob, queues

# Django makes a backend for each thread, and they all share a queue.
_shared_queue = lru_cache(256)(JobQueue)


@dataclass(frozen=True, slots=True)
class _Uncommitted:
    """An `on_commit` callback, by which a transaction finds the tasks that it has enqueued."""

    result: Any
    submit: Callable[[], object] | None

    def __call__(self) -> None:
        if self.submit is not None:
            self.submit()


class Backend(backends.BaseTaskBackend):  # type: ignore[misc,name-defined]
    """Keeps tasks in Django's database, or at the `URL` in its `OPTIONS`."""

    supports_defer = supports_priority = supports_async_task = supports_get_result = True

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Inside `atomic()`, the task exists if and only if that commits."""
        self.validate_task(task)
        priority, options = int(task.priority), self.headrace_options
        call = Call(task.module_path, list(args), kwargs, priority, timezone.now(), task.run_after)
        result = call.result(task, uuid4().hex)
        call.args, call.kwargs = result.args, result.kwargs
        jobs, connection = blocking(self.jobs(task.queue_name)), connections[options.DATABASE]
        request = call if options.is_in_database else _as_stored(call)

        def submit(send: Callable[..., object] = jobs.submit, *within: object) -> None:
            delay = task.run_after and max(task.run_after.timestamp() - time.time(), 0)
            send(*within, request, job_id=result.id, priority=priority, delay=delay)

        is_in_transaction = connection.in_atomic_block
        if options.is_in_database:
            with nullcontext() if is_in_transaction else transaction.atomic(options.DATABASE):
                submit(jobs.submit_in, connection)
        elif not is_in_transaction:
            submit()
        if is_in_transaction:
            connection.on_commit(_Uncommitted(result, None if options.is_in_database else submit))
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """The task's result so far. Raises `TaskResultDoesNotExist`."""
        options = self.headrace_options
        connection, bus = connections[options.DATABASE], options.bus()
        for _, callback, _ in connection.run_on_commit:
            if isinstance(callback, _Uncommitted) and callback.result.id == result_id:
                return callback.result
        if options.is_in_database and connection.vendor == "sqlite" and connection.in_atomic_block:
            bus = JoinedSqlite(connection)
        for queue in sorted(self.queues or self.queues_in_use()):
            jobs = JobQueue(self._prefix + queue, bus, keep_for=options.KEEP_FOR)
            with suppress(UnknownJob, ArgumentError, ArgumentTypeError):
                job = blocking(jobs).status(result_id)
                try:
                    return result_of(job, self.alias, queue)
                except Reject as error:
                    raise exceptions.TaskResultDoesNotExist(result_id) from error
        raise exceptions.TaskResultDoesNotExist(result_id)

    def check(self, **_arguments: object) -> Iterator[Any]:
        """The app checks all else."""
        if not apps.is_installed(APP):
            hint = f"Add {APP!r} to INSTALLED_APPS."
            yield Error("headrace's backend needs its app.", hint=hint, id="headrace.E004")

    @property
    def headrace_options(self) -> Options:
        return Options.of({"OPTIONS": self.options})

    def jobs(self, queue: str = "default") -> JobQueue:
        """The job queue behind one of `QUEUES`, in which a result's id is a job's."""
        options = self.headrace_options
        return _shared_queue(self._prefix + queue, options.bus(), None, options.KEEP_FOR)

    @property
    def _prefix(self) -> str:
        return "tasks." if self.alias == "default" else f"{self.alias}-tasks."

    def queues_in_use(self) -> list[str]:
        """The queues that tasks have been stored in."""
        names = async_to_sync(queues)(self.headrace_options.bus())
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]


def _as_stored(call: Call) -> Any:
    """So that what cannot be stored is refused now, and not after the commit."""
    return Message.of(call).json()
