"""Waiting for what has no event to wait on, for as long as there is progress.

A `timeout` counts the seconds in which nothing changed, so a busy machine makes a test slower but
does not fail it. Progress is a change in the local variables that the condition reads: a number,
the size of a collection, a backlog, or what a router has received and acked. Where it shows
elsewhere, pass `progress=`, a function whose value changes.
"""

import inspect
import reprlib
import time
from collections import Counter
from collections.abc import Sized
from contextlib import suppress

import anyio

from headrace import Handler, Router
from headrace.backend import Backlog

_MOST_TIMEOUTS = 12  # Progress may be endless, as with a message that is retried for ever.
_LONGEST_WAIT = 400.0  # pytest's own timeout would end the whole run
_LONGEST_STEP = 0.25  # of a longer step, the rest is time in which this process could not run

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 100


async def until(condition, timeout=20.0, *, progress=None):
    """Wait until `condition()`, plain or async, is true, and return its value."""
    patience = _Patience(condition, timeout, progress)
    with anyio.move_on_after(patience.longest):
        while patience.lasts():
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await anyio.sleep(min(0.005 + patience.waited / 100, 0.05))
    raise patience.error()


def wait_until(condition, timeout=60.0, *, progress=None):
    """As `until`, for code with no event loop."""
    patience = _Patience(condition, timeout, progress)
    while patience.lasts():
        if value := condition():
            return value
        time.sleep(0.05)
    raise patience.error()


class _Patience:
    def __init__(self, condition, timeout, progress):
        self.longest = min(timeout * _MOST_TIMEOUTS, _LONGEST_WAIT)
        self.waited = self._quiet = 0.0
        self._condition, self._timeout = condition, timeout
        self._progress = progress or (lambda: list(map(_measure, _variables_of(condition))))
        self._seen, self._looked_at = None, time.monotonic()

    def lasts(self):
        now, seen = time.monotonic(), self._progress()
        step, self._looked_at = now - self._looked_at, now
        self.waited += step
        self._quiet = self._quiet + min(step, _LONGEST_STEP) if seen == self._seen else 0.0
        self._seen = seen
        return self._quiet <= self._timeout and self.waited <= self.longest

    def error(self):
        waited = f"waited {self.waited:.1f} s, the last {self._quiet:.1f} s with no progress,"
        return TimeoutError(f"{waited} for {_describe(self._condition)}")


def _variables_of(condition):
    for cell in getattr(condition, "__closure__", None) or ():
        with suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


def _measure(value):
    match value:
        case int():
            return value
        case Backlog():
            return value.waiting, value.pending, value.set_aside
        case Router():
            return list(map(_measure, list(value.handlers.values())))
        case Handler():
            return (stats := value.stats()).received, stats.acked
        case Counter():
            return len(value), sum(list(value.values()))
        case Sized():
            return len(value)
    return None


def _describe(condition):
    """Its source, and the values of the local variables that it reads."""
    try:
        source, variables = inspect.getsource(condition), inspect.getclosurevars(condition)
    except (TypeError, OSError, ValueError):
        return repr(condition)
    values = [f"{name} = {_brief.repr(value)}" for name, value in variables.nonlocals.items()]
    return "\n".join([source.strip(), *values])


async def drained(bus, topic, group, timeout=20.0):
    """Wait until the broker shows that the group has acked everything."""
    backlog = None

    async def empty():
        nonlocal backlog  # so that a timeout shows what was left
        backlog = await bus.backlog(topic, group)
        return backlog is not None and backlog.waiting + backlog.pending == 0

    await until(empty, timeout)


def lines(logs, text):
    """The captured log lines whose event mentions `text`."""
    return [line for line in logs if text in line["event"]]
