"""Running the tasks of a queue, with Django's contexts and signals."""

import inspect
import os
import socket
from contextlib import suppress
from typing import Any, NoReturn

import anyio
from asgiref.sync import sync_to_async
from django.utils import timezone

from headrace import BrokerError, Message, RetryLater, Router
from headrace.integrations.django._api import base, normalize_json, signals
from headrace.integrations.django._backend import Backend
from headrace.integrations.django._calls import Call, class_path, failure, updated
from headrace.integrations.django._care import wait_out_outage
from headrace.jobs import Job
from headrace.lowlevel import handler_context, traceback_of

_TRIM_INTERVAL = 60.0


def add_worker(router: Router, backend: Backend, queue: str, concurrency: int) -> None:
    """Have `router` run the tasks of one of the backend's queues."""
    jobs, options = backend.jobs(queue), backend.headrace_options
    worker_id, bus = f"{socket.gethostname()}:{os.getpid()}", options.bus()

    @jobs.worker(router, concurrency=concurrency, max_attempts=options.MAX_ATTEMPTS)
    def run_task(call: Call, job: Job) -> Any:
        task = call.find_task(backend.alias, queue)
        result = call.result(
            task, job.id, "RUNNING", started_at=timezone.now(), worker_ids=[worker_id] * job.attempt
        )
        attempt = _Attempt(type(backend), result, is_last=job.attempt >= options.MAX_ATTEMPTS)
        return attempt.run()

    async def trim_endings() -> None:
        """Each ending is published, and most projects read none of them."""
        while True:
            with suppress(BrokerError):
                for ending in ("finished", "failed"):
                    await bus.trim(f"{jobs.name}.{ending}", options.KEEP_FOR)
            await anyio.sleep(_TRIM_INTERVAL)

    if hasattr(bus, "trim"):
        handler_context(router.handlers[jobs.name]).loops.append(trim_endings)


class _Attempt:
    def __init__(self, sender: type, result: Any, *, is_last: bool) -> None:
        self._sender, self._result, self._is_last = sender, result, is_last

    def run(self) -> Any:
        """The task's return value. For an async task, a coroutine that the event loop awaits."""
        try:
            signals.task_started.send(self._sender, task_result=self._result)
            if inspect.iscoroutinefunction(self._result.task.func):
                return self._run_async()
            value = _storable(self._call())
        except (Exception, SystemExit) as error:
            self._failed(error)
        return self._succeeded(value)

    async def _run_async(self) -> Any:
        try:
            value = _storable(await self._call())
        except (Exception, SystemExit) as error:
            await sync_to_async(self._failed)(error)
        return await sync_to_async(self._succeeded)(value)

    def _call(self) -> Any:
        result = self._result
        context = [base.TaskContext(task_result=result)] if result.task.takes_context else []
        return result.task.func(*context, *result.args, **result.kwargs)

    def _succeeded(self, value: Any) -> Any:
        self._finish("SUCCESSFUL", _return_value=value)
        return value

    def _failed(self, error: BaseException) -> NoReturn:
        if isinstance(error, RetryLater) and not (error.counts and self._is_last):
            raise error
        wait_out_outage(error)
        stored = base.TaskError(
            exception_class_path=class_path(error), traceback=traceback_of(error)
        )
        self._finish("FAILED", errors=[stored])
        raise failure(error) from error

    def _finish(self, status: str, **outcome: object) -> None:
        status = base.TaskResultStatus(status)
        updated(self._result, status=status, finished_at=timezone.now(), **outcome)
        # A receiver's error is logged. Raising it would run a finished task again.
        signals.task_finished.send_robust(self._sender, task_result=self._result)


def _storable(value: object) -> Any:
    if value is not None:
        Message.of(value := normalize_json(value))
    return value
