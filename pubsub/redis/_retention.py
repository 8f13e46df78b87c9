"""Trimming old entries."""

from time import monotonic

from headrace import BrokerError
from headrace.backend import ReadsHistory
from headrace.lowlevel import Log
from headrace.pubsub._poison import RESOLVED, spare_poison
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._server import Server

_LONGEST_INTERVAL = 5.0
_LONGEST_TURN = 0.05  # A publish or a fetch waits for it. The next one goes on with the rest.
_REST = 20  # times as long as a trim took, since that of a poison topic reads all its marks


class Retention:
    """Trims the topics that are in use, every few seconds, unless `seconds` is None."""

    def __init__(self, bus: ReadsHistory, server: Server, seconds: float | None) -> None:
        self._bus = bus
        self._server = server
        self._seconds = seconds
        self._resting: dict[str, float] = {}  # until when, by topic
        self._round_ends = 0.0

    async def apply(self, topic: str) -> None:
        """Trim the topic if that is due. A failure is only logged."""
        if self._seconds is None:
            return
        if (now := monotonic()) >= self._round_ends:
            self._round_ends = now + min(self._seconds / 2, _LONGEST_INTERVAL)
            self._resting = {name: end for name, end in list(self._resting.items()) if end > now}
        if topic in self._resting:
            return
        self._resting[topic] = now
        try:
            while not await self.trim_some(topic, self._seconds):
                if monotonic() > now + _LONGEST_TURN:
                    self._resting.pop(topic, None)
                    return
        except BrokerError as error:
            Log().warning("could not trim a topic", topic=topic, error=str(error))
        else:
            self._resting[topic] = now + _REST * (monotonic() - now)

    async def trim_some(self, topic: str, age: float) -> bool:
        """Drop some of what is older than `age`, in a short step. Returns whether that was all."""
        run, script, has_marks = self._server.run, lua("trim"), topic.endswith(RESOLVED)
        answer, cutoff = await run(script, [topic], int(age * 1000), "", int(has_marks))
        if answer == b"ask":
            allowed = await spare_poison(self._bus, topic, int(cutoff) / 1000)
            await run(script, [topic], 0, round(allowed * 1000), 0)
        return bool(answer != b"more")
