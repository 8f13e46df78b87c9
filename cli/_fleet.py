"""Keeping a number of replicas alive."""

import os
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import anyio
import structlog
from anyio.abc import Process

from headrace import Backoff
from headrace.cli._exit import Status
from headrace.cli._replica import ENDED, RUNNING, Settings, command
from headrace.lowlevel import Notifier, background, task_group

_RESTART = Backoff(initial=0.5, maximum=30.0)
_STABLE_AFTER = 60.0
_MOST_FAILED_STARTS = 10
_FORCE_GRACE = 10.0


@dataclass(slots=True)
class _Run:
    """What became of one process."""

    started: bool = False
    ended: bool = False
    status: int = 0


class Fleet:
    """Replaces a replica that crashes, and stops them all when one meets a fatal error."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._log = structlog.get_logger("headrace")
        self._changed = Notifier()
        self._has_run = self._draining = self._forcing = False
        self._status: int = Status.OK

    async def run(self) -> int:
        """Wait until every replica has ended for good, and return the first failure's status."""
        async with task_group() as tasks:
            # The first goes alone, so that a mistake in the program is reported once.
            tasks.start_soon(self._keep_alive, 1)
            await self._changed.until(lambda: self._has_run or self._draining)
            for number in range(2, self._settings.workers + 1):
                tasks.start_soon(self._keep_alive, number)
        return self._status

    def drain(self) -> None:
        """Have each replica finish its running calls and exit."""
        self._draining = True
        self._changed.notify()

    def force(self) -> None:
        """Have each replica cancel its running calls. One that does not exit is killed."""
        self._forcing = True
        self.drain()

    async def _keep_alive(self, number: int) -> None:
        has_run, crashes, failed_starts = False, 0, 0
        while not self._draining:
            began = monotonic()
            run = await self._run_replica(number)
            # Once another replica has run the program, being killed is no sign of a mistake in it.
            has_run |= run.started or (run.status < 0 and self._has_run)
            failed_starts = 0 if run.started else failed_starts + 1
            if run.started and run.ended and run.status == Status.OK:
                return
            # A replacement that cannot start may be meeting an outage that the others ride out.
            cannot_start = not has_run or failed_starts >= _MOST_FAILED_STARTS
            fatal = run.ended if run.started else cannot_start
            if fatal or self._draining:
                self._status = self._status or (Status.FAILED if run.status < 0 else run.status)
                if run.status < 0:
                    self._log.error("worker was killed", worker=number, status=run.status)
                self.drain()
                return
            crashes = 1 if monotonic() - began > _STABLE_AFTER else crashes + 1
            self._log.error("worker died; starting another", worker=number, status=run.status)
            with anyio.move_on_after(_RESTART.delay(crashes)):
                await self._changed.until(lambda: self._draining)

    async def _run_replica(self, number: int) -> _Run:
        run = _Run()
        link, theirs = socket.socketpair()
        with link:
            with theirs:
                process = await anyio.open_process(
                    command(self._settings, number, theirs),
                    stdin=None,
                    stdout=None,
                    stderr=None,
                    env=os.environ | {"HEADRACE_WORKER": str(number)},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the supervisor alone.
                )
            self._log.info("worker started", worker=number, pid=process.pid)
            link.setblocking(False)
            async with process, background() as tasks:
                tasks.start_soon(self._listen, link, run)
                tasks.start_soon(self._stop_when_asked, process, link)
                run.status = await process.wait()
            self._read_reports(link, run)
        _drop_gauges(process.pid)
        return run

    async def _listen(self, link: socket.socket, run: _Run) -> None:
        await anyio.wait_readable(link)
        self._read_reports(link, run)

    def _read_reports(self, link: socket.socket, run: _Run) -> None:
        with suppress(OSError):
            reports = link.recv(len(RUNNING + ENDED))
            run.started |= RUNNING in reports
            run.ended |= ENDED in reports
        self._has_run |= run.started
        self._changed.notify()

    async def _stop_when_asked(self, process: Process, link: socket.socket) -> None:
        await self._changed.until(lambda: self._draining)
        with suppress(OSError):  # It may have exited this instant.
            link.shutdown(socket.SHUT_WR)
            await self._changed.until(lambda: self._forcing)
            # It takes two signals to force a close, and two of a kind may arrive as one.
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)
            await anyio.sleep(_FORCE_GRACE)
            process.kill()


def _drop_gauges(pid: int) -> None:
    """In Prometheus's multiprocess mode, a killed process leaves its last values in a file."""
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        with suppress(ImportError, OSError):
            from prometheus_client.multiprocess import mark_process_dead

            mark_process_dead(pid)  # type: ignore[no-untyped-call]
