"""Logging slow calls, with where their time went."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from headrace import HandlerFunc, Message
from headrace.lowlevel import check_name, check_seconds, handler_context

# Seconds by stage. A stage is the path of names that leads to it, outermost first.
_Stages = dict[tuple[str, ...], float]

_stages: ContextVar[_Stages] = ContextVar("headrace.stages")
_path: ContextVar[tuple[str, ...]] = ContextVar("headrace.stage", default=())


class SlowLog:
    """Logs each call that takes `threshold` seconds or more, whether or not it succeeds.

    The line has the call's `seconds`, their split into `stages` and `unstaged`, and how long the
    message was `queued` between its publish and this call.
    """

    def __init__(self, threshold: float = 2.0) -> None:
        self._threshold = check_seconds("threshold", threshold, allow_zero=True)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def slow_log(message: Message) -> Sequence[Message]:
            stages: _Stages = {}
            _stages.set(stages)
            began = time.monotonic()
            try:
                return await handle(message)
            finally:
                if (seconds := time.monotonic() - began) >= self._threshold:
                    _report(message, seconds, stages.copy())

        return slow_log


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Name a part of a call for `SlowLog`: `with stage("db"):`. Without one it does nothing.

    Blocks with one name add up. One inside another is logged as `outer/inner`.
    """
    path = (*_path.get(), check_name("a stage's name", name))
    stages, token, began = _stages.get({}), _path.set(path), time.monotonic()
    try:
        yield
    finally:
        stages[path] = stages.get(path, 0.0) + time.monotonic() - began
        _path.reset(token)


def _report(message: Message, seconds: float, stages: _Stages) -> None:
    staged = sum(spent for path, spent in stages.items() if len(path) == 1)
    slowest_first = sorted(stages.items(), key=lambda item: -item[1])
    queued = None
    if message.published_at is not None:
        queued = round(max(time.time() - seconds - message.published_at, 0.0), 3)
    handler_context().log.warning(
        "slow call",
        uuid=message.uuid,
        attempt=message.attempt,
        seconds=round(seconds, 3),
        stages={"/".join(path): round(spent, 3) for path, spent in slowest_first},
        unstaged=round(max(seconds - staged, 0.0), 3),
        queued=queued,
    )
