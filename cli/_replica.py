"""One supervised process. It shares a socket with its supervisor, and drains when that ends.

So a supervisor that is killed leaves no orphans, and one that stops sends no signal, which would
count as the second where a service manager signals every process at once.
"""

import inspect
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import anyio
import msgspec
from structlog.contextvars import bind_contextvars

from headrace import Router
from headrace.cli import _logs
from headrace.cli._exit import reported
from headrace.cli._run import run
from headrace.lowlevel import background, handler_context, router_context

RUNNING = b"r"
ENDED = b"e"
"""Sent once the router has closed, even with an error. A crash sends nothing."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """What `headrace run` was asked for."""

    reference: str
    workers: int
    reload: bool
    log_level: str
    as_json: bool


def command(settings: Settings, number: int, link: socket.socket) -> list[str]:
    """The command line that starts a replica."""
    # Cached bytecode is dated to the second, so it could hide a quick edit from a reload.
    python = [sys.executable, "-PB" if settings.reload else "-P"]
    arguments = msgspec.json.encode([settings, number, link.fileno()]).decode()
    return [*python, "-m", "headrace.cli._replica", arguments]


def _main() -> int:
    settings, number, descriptor = msgspec.json.decode(sys.argv[1], type=tuple[Settings, int, int])
    _logs.configure(settings.log_level, as_json=settings.as_json)
    link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)
    if settings.workers > 1:
        bind_contextvars(worker=number)
    warnings = [_warn_of_replicas] if settings.workers > 1 and number == 1 else []
    status = run(settings.reference, *warnings, partial(_supervised, link))
    _report(link, ENDED)
    return status


@asynccontextmanager
async def _supervised(link: socket.socket, router: Router) -> AsyncIterator[None]:
    async def report_running() -> None:
        await router.wait_running()
        _report(link, RUNNING)

    async def drain_when_told() -> None:
        await anyio.wait_readable(link)
        await router.close()

    async with background(report_running, drain_when_told):
        yield


def _report(link: socket.socket, event: bytes) -> None:
    with suppress(OSError):  # The supervisor is gone.
        link.send(event)


def _warn_of_replicas(router: Router) -> None:
    affected: dict[str, list[str]] = {}
    for name, handler in router.handlers.items():
        subscriber = inspect.unwrap(handler_context(handler).subscriber)  # type: ignore[arg-type]
        if problem := getattr(subscriber, "needs_one_process", None):
            affected.setdefault(problem, []).append(name)
    for warning, handlers in affected.items():
        router_context(router).log.warning(warning, handlers=handlers)


if __name__ == "__main__":
    sys.exit(reported(_main))
