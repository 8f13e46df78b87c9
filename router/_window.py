"""The window: how many messages to hold, and when to fetch more."""

DEFAULT_PREFETCH = 1000
MAX_BYTES = 64 * 1024 * 1024

_LOOKAHEAD = 0.1  # seconds of work to keep at hand
_SMOOTHING = 0.2  # the weight of the newest sample in the mean call time


class Window:
    """Counts what a subscription holds, and sizes its next fetch.

    Under a hard cap, it aims to have work for the next tenth of a second: a quick function gets
    big batches, and a slow one leaves the backlog to other replicas.

    Attributes:
        held: Messages that are neither acked nor withdrawn.
        uncommitted: Messages that are acked and not yet committed.
        bytes: The size of both kinds together.
        unpublished: Messages, acked or not, whose outputs are on their way.
        running: Calls in progress.
    """

    def __init__(self, concurrency: int, prefetch: int | None) -> None:
        self.concurrency = concurrency
        self.held = self.uncommitted = self.unpublished = self.bytes = self.running = 0
        self._cap = prefetch or max(DEFAULT_PREFETCH, 2 * concurrency)
        self._call_time: float | None = None
        self._message_size = 1

    @property
    def full(self) -> bool:
        """Whether a hard cap forbids another fetch."""
        return self.held >= self._cap or self.bytes >= MAX_BYTES

    def free(self) -> int:
        """How many more messages fit under the hard caps."""
        return min(self._cap - self.held, (MAX_BYTES - self.bytes) // self._message_size + 1)

    def admit(self, count: int, size: int) -> None:
        """Count a fetched batch of `size` bytes in all."""
        self.held += count
        self.bytes += size
        if count:
            self._message_size = size // count + 1

    def record_calls(self, count: int, seconds: float) -> None:
        """Learn from `count` calls that took `seconds` in all."""
        sample = max(seconds / count, 1e-9)
        mean = self._call_time
        self._call_time = sample if mean is None else mean + _SMOOTHING * (sample - mean)

    def room(self, runnable: int) -> int:
        """How many messages to fetch now; 0 to wait."""
        if self.full or max(self.uncommitted, self.unpublished) >= self._cap:
            return 0
        aim = self.concurrency
        if self._call_time is not None:
            aim = int(aim * (1 + _LOOKAHEAD / self._call_time))
        fitting = MAX_BYTES // self._message_size + 1
        active = runnable + self.running
        room = min(aim - active, self.free())
        # Refilling when a third is free keeps batches big, yet lets reading overlap handling.
        if active < self.concurrency or 3 * room >= min(aim, self._cap, fitting):
            return max(room, 0)
        return 0
