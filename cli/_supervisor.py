"""The parent process of `--workers` and `--reload`: it answers to signals and to edits."""

import signal
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import structlog
import watchfiles

from headrace.cli._fleet import Fleet
from headrace.cli._replica import Settings
from headrace.lowlevel import Notifier, background


class Supervisor:
    """Runs a fleet of replicas, and with `reload` a new fleet after each edit."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._log = structlog.get_logger("headrace")
        self._fleet = Fleet(settings)
        self._changed = Notifier()
        self._edited = self._stopping = False

    async def run(self) -> int:
        """Return the status of the last fleet."""
        hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hang_up) as signals:
            async with background() as tasks:
                tasks.start_soon(self._stop_on, signals)
                if self._settings.reload:
                    tasks.start_soon(self._watch_files)
                status = await self._fleet.run()
                while self._settings.reload and await self._wait_for_edit():
                    self._fleet, self._edited = Fleet(self._settings), False
                    status = await self._fleet.run()
        return status

    async def _wait_for_edit(self) -> bool:
        if not (self._edited or self._stopping):
            self._log.info("waiting for a file to change")
        await self._changed.until(lambda: self._edited or self._stopping)
        return not self._stopping

    async def _watch_files(self) -> None:
        edits = watchfiles.awatch(
            Path.cwd(), watch_filter=watchfiles.PythonFilter(), ignore_permission_denied=True
        )
        async for changes in edits:
            self._log.info("reloading", changed=min(path for _, path in changes))
            self._edited = True
            self._fleet.drain()
            self._changed.notify()

    async def _stop_on(self, signals: AsyncIterator[int]) -> None:
        name = signal.Signals(await anext(signals)).name
        self._log.info("draining; send the signal again to force", signal=name)
        self._stopping = True
        self._fleet.drain()
        self._changed.notify()
        async for number in signals:
            if number != signal.SIGHUP:  # A terminal that closes may send two.
                self._fleet.force()
