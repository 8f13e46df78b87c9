"""Deleting old rows in the background."""

from collections.abc import Hashable
from concurrent.futures import Future
from time import monotonic

from headrace.lowlevel import Log
from headrace.pubsub.sql._database import Database, Step

_LONGEST_INTERVAL = 5.0


class Sweeper:
    """Sweeps what is in use every few seconds, or more often if its rows are short-lived."""

    def __init__(self, database: Database, lifetime: float) -> None:
        self.interval = min(lifetime / 2, _LONGEST_INTERVAL)
        self._database = database
        self._swept: set[Hashable] = set()
        self._round_ends = 0.0
        self._log = Log()

    def sweep(self, what: Hashable, step: Step[bool]) -> None:
        """If it is time, start `step`, and repeat it while it says that more is left."""
        if (now := monotonic()) >= self._round_ends:
            self._round_ends, self._swept = now + self.interval, set()
        if what not in (swept := self._swept):
            swept.add(what)
            self._start(step, self._round_ends)

    def _start(self, step: Step[bool], until: float) -> None:
        def ended(future: Future[bool]) -> None:
            if error := future.exception():
                self._log.warning("could not delete old rows", error=str(error))
            elif future.result() and monotonic() < until:  # After that, the next round goes on.
                self._start(step, until)

        if not self._database.closed:
            self._database.start(step).add_done_callback(ended)
