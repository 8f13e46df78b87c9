"""Waiting for what has no event to wait on."""

import inspect
import reprlib
import time

import anyio

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 100


async def until(condition, timeout=20.0):
    """Wait until `condition()`, plain or async, is true, and return its value."""
    with anyio.move_on_after(timeout):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await anyio.sleep(0.005)
    raise TimeoutError(f"waited {timeout:g} s for {_describe(condition)}")


def wait_until(condition, timeout=60.0):
    """As `until`, for code with no event loop."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {_describe(condition)}")
        time.sleep(0.05)
    return value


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
