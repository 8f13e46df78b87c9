"""Logging slow calls, with where their time went."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from datetime import timedelta
from functools import partial

from headrace import HandlerFunc, Message
from headrace.lowlevel import (
    Log,
    check_duration,
    check_name,
    delivery_of,
    fork_safe_lock,
    handler_context,
)

_SHORTEST_SLEEP = 0.05

_Path = tuple[str, ...]
"""A stage, as the names that lead to it, outermost first."""

_call: ContextVar["_Call | None"] = ContextVar("headrace.slow_log", default=None)
_path: ContextVar[_Path] = ContextVar("headrace.stage", default=())
_lock = fork_safe_lock()


class SlowLog:
    """Logs each call that takes `threshold` seconds or more, with the publish of its outputs.

    The line has the `seconds`, their split into `stages`, `unstaged` and `publish`, the `counts` of
    the stages, and how long the message was `queued` before this call. A call that is still running
    is reported at the threshold, and again each time that its age doubles.

    The time includes the middlewares added after this one. `queued` compares the broker's clock
    with the process's.
    """

    def __init__(self, threshold: float | timedelta = 2.0) -> None:
        self._threshold = check_duration("threshold", threshold, allow_zero=True)
        self._running: dict[_Call, None] = {}
        self._watcher: threading.Thread | None = None

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        log = handler_context().log
        if self._watcher is not None and not self._watcher.is_alive():  # as after a fork
            self._watcher = None

        async def slow_log(message: Message) -> Sequence[Message]:
            _call.set(call := _Call(message, log, self._threshold))
            self._running[call] = None
            if self._watcher is None and self._threshold:
                self._watch()
            outputs: Sequence[Message] = ()
            try:
                outputs = await handle(message)
                return outputs
            finally:
                self._running.pop(call, None)
                if outputs and delivery_of(message) is not None:
                    message.on_settled(partial(call.published, time.monotonic()))
                else:
                    call.end(publish=0.0)

        return slow_log

    def _watch(self) -> None:
        """In a thread, which ends when no call runs, since a call may hang the event loop too."""
        with _lock:
            if self._watcher is None:
                self._watcher = threading.Thread(
                    target=self._report_running, name="headrace-slow-log", daemon=True
                )
                self._watcher.start()

    def _report_running(self) -> None:
        wait = self._threshold
        while True:
            time.sleep(max(wait, _SHORTEST_SLEEP))
            with _lock:
                # Cleared first, so that a call which this look misses starts another thread.
                watcher, self._watcher = self._watcher, None
                if not (calls := list(self._running)):
                    return
                self._watcher = watcher
            wait = min(self._threshold, *(call.report_if_due() for call in calls))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Name a part of a call for `SlowLog`: `with stage("db"):`. Without one it does nothing.

    Blocks with one name add up. One inside another is logged as `outer/inner`.

    It works in any function that the handler calls, also in a thread. Stages that run at the same
    time can add up to more than the call's `seconds`.
    """
    path = (*_path.get(), check_name("a stage's name", name))
    if (call := _call.get()) is None:
        yield
        return
    token, began = _path.set(path), time.monotonic()
    call.open.append(path)
    try:
        yield
    finally:
        call.open.remove(path)
        count, spent = call.stages.get(path, (0, 0.0))
        call.stages[path] = count + 1, spent + time.monotonic() - began
        _path.reset(token)


class _Call:
    """One call's times.

    Attributes:
        stages: For each, how many of its blocks have ended, and their seconds.
        open: The stages whose blocks have not ended.
    """

    __slots__ = ("_began", "_log", "_message", "_due", "_threshold", "_variables", "open", "stages")

    def __init__(self, message: Message, log: Log, threshold: float) -> None:
        self.stages: dict[_Path, tuple[int, float]] = {}
        self.open: list[_Path] = []
        self._message = message
        self._log = log
        self._threshold = self._due = threshold
        self._variables = copy_context()  # for the correlation id, in lines logged from elsewhere
        self._began = time.monotonic()

    def report_if_due(self) -> float:
        """Log that it is still running, if it is time to. Returns the seconds until it next is."""
        if (seconds := time.monotonic() - self._began) >= self._due:
            self._due = 2 * seconds
            latest = next(map("/".join, self.open[-1:]), None)
            self._report("call still running", seconds, stage=latest)
        return self._due - seconds

    def published(self, returned_at: float, _acked: bool) -> None:
        self.end(publish=time.monotonic() - returned_at)

    def end(self, publish: float) -> None:
        if (seconds := time.monotonic() - self._began) >= self._threshold:
            staged = sum(spent for path, (_, spent) in self.stages.copy().items() if len(path) == 1)
            unstaged = round(max(seconds - publish - staged, 0.0), 3)
            self._report("slow call", seconds, unstaged=unstaged, publish=round(publish, 3))

    def _report(self, event: str, seconds: float, **details: object) -> None:
        message, queued = self._message, None
        if message.published_at is not None:
            queued = round(max(time.time() - seconds - message.published_at, 0.0), 3)
        slowest_first = sorted(self.stages.copy().items(), key=lambda item: -item[1][1])
        fields = {
            "uuid": message.uuid,
            "attempt": message.attempt,
            "seconds": round(seconds, 3),
            "stages": {"/".join(path): round(spent, 3) for path, (_, spent) in slowest_first},
            "counts": {"/".join(path): count for path, (count, _) in slowest_first},
            "queued": queued,
        }
        self._variables.copy().run(lambda: self._log.warning(event, **fields, **details))
