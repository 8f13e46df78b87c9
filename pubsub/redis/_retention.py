"""Trimming old entries."""

from time import monotonic

from headrace import BrokerError
from headrace.lowlevel import Log
from headrace.pubsub.redis import _scripts
from headrace.pubsub.redis._server import Server

_LONGEST_INTERVAL = 5.0


class Retention:
    """Trims the topics that are in use, every few seconds. With `seconds` None it does nothing."""

    def __init__(self, server: Server, seconds: float | None, log: Log) -> None:
        self._server = server
        self._seconds = seconds
        self._log = log
        self._trimmed: set[str] = set()
        self._round_ends = 0.0

    async def apply(self, topic: str) -> None:
        """Trim the topic if that is due. A failure is only logged."""
        if self._seconds is None:
            return
        if (now := monotonic()) >= self._round_ends:
            self._round_ends = now + min(self._seconds / 2, _LONGEST_INTERVAL)
            self._trimmed.clear()
        if topic not in self._trimmed:
            self._trimmed.add(topic)
            try:
                await self._server.run(_scripts.TRIM, [topic], int(self._seconds * 1000))
            except BrokerError as error:
                self._log.warning("could not trim a topic", topic=topic, error=str(error))
