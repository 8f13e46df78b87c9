"""The window: how much a handler holds, and when it may fetch more."""

DEFAULT_PREFETCH = 1000
MAX_BYTES = 64 * 1024 * 1024

_OUTPUT_RESERVE = MAX_BYTES // 4  # so that a window full of inputs can still be worked off
_LOOKAHEAD = 0.1  # seconds of work to keep at hand
_WIDEST = 64 * DEFAULT_PREFETCH
_SMOOTHING = 0.2  # the weight of the newest sample in the mean call time


class Window:
    """Counts what a subscription holds, and sizes its next fetch. Only its methods change a count.

    Under a hard cap, it aims to have work for the next tenth of a second: a quick function gets
    big batches, and a slow one leaves the backlog to other replicas.

    Attributes:
        held: Messages that are neither acked nor withdrawn.
        uncommitted: Messages that are acked and not yet committed.
        unpublished: Messages, acked or not, whose outputs are on their way.
        bytes: The size of all those messages and outputs.
        capacity: How many messages fit in all, at their present size.
        widest: How many may ever be held.
        running: Workers that are making calls.
        outputs_fit: Whether another call may start, and so make more outputs.
    """

    def __init__(
        self, concurrency: int, prefetch: int | None, *, shares_keys: bool = False
    ) -> None:
        self.concurrency = concurrency
        self.held = self.uncommitted = self.unpublished = self.bytes = self.running = 0
        self.outputs_fit = True
        self._cap = self._usual_cap = prefetch or max(DEFAULT_PREFETCH, 2 * concurrency)
        self.widest = prefetch or max(_WIDEST, self._cap)
        self.capacity = min(self._cap, MAX_BYTES)
        self._shares_keys = shares_keys
        self._call_time: float | None = None
        self._message_size = 1
        self._output_bytes = 0

    @property
    def full(self) -> bool:
        """Whether a hard cap forbids another fetch."""
        cap = self._cap
        is_at_cap = self.held >= cap or self.uncommitted >= cap or self.unpublished >= cap
        return is_at_cap or self.bytes >= MAX_BYTES

    @property
    def over_half(self) -> bool:
        """Whether the held messages take more than half of the capacity."""
        return self.held > self.capacity / 2

    def key_share(self) -> int:
        """How many messages one key may have here, so that each worker can have a key.

        With quick calls it is more, or one busy key would wait for the broker after every few.
        """
        worked_off_soon = int(_LOOKAHEAD / self._call_time) if self._call_time else 0
        capacity = self.capacity
        return max(capacity // self.concurrency, min(worked_off_soon, capacity // 2), 1)

    def free(self) -> int:
        """How many more messages fit under the hard caps."""
        return min(self._cap - self.held, (MAX_BYTES - self.bytes) // self._message_size + 1)

    def room(self, runnable: int) -> int:
        """How many messages to fetch now; 0 to wait."""
        aim = concurrency = self.concurrency
        if self._call_time is not None:
            aim = int(aim * (1 + _LOOKAHEAD / self._call_time))
        is_busy = (active := runnable + self.running) >= concurrency
        # A key that is fetched is denied to other replicas. So a busy one counts all that it has.
        room = aim - (self.held if self._shares_keys and is_busy else active)
        fitting = (MAX_BYTES - self.bytes) // self._message_size + 1
        room = min(room, self._cap - self.held, fitting)
        # Refilling when a third is free keeps batches big, yet lets reading overlap handling.
        if is_busy and 3 * room < aim and 3 * room < self.capacity:
            return 0
        return 0 if self.full else max(room, 0)

    def widen(self) -> bool:
        """Double a default cap until few messages are held again. Returns whether it could."""
        if can := self._cap < self.widest and self.over_half and self.bytes < MAX_BYTES:
            self._cap = min(2 * self._cap, self.widest)
        return can

    def admit(self, count: int, size: int) -> None:
        """Count a fetched batch of `size` bytes in all."""
        if 2 * (self.held + count) <= self._usual_cap:  # Above half, `widen` may just have acted.
            self._cap = self._usual_cap
        self.held += count
        self.bytes += size
        if count:
            self._message_size = size // count + 1
            self.capacity = min(self._cap, MAX_BYTES // self._message_size + 1)

    def withdraw(self, size: int) -> None:
        """Stop counting a held message."""
        self.held -= 1
        self.bytes -= size

    def ack(self) -> None:
        """Count a held message as acked."""
        self.held -= 1
        self.uncommitted += 1

    def commit(self, count: int, size: int) -> None:
        """Stop counting acked messages."""
        self.uncommitted -= count
        self.bytes -= size

    def count_outputs(self, inputs: int, size: int) -> None:
        """Count the outputs of so many inputs, or with negative numbers stop counting them."""
        self.unpublished += inputs
        self.bytes += size
        self._output_bytes += size
        self.outputs_fit = self.bytes < MAX_BYTES or self._output_bytes < _OUTPUT_RESERVE

    def begin_calls(self) -> None:
        """Count a worker that makes calls, one after another."""
        self.running += 1

    def end_calls(self, count: int, seconds: float) -> None:
        """Stop counting a worker, whose `count` calls took `seconds` in all."""
        self.running -= 1
        if count:
            self.record_calls(count, seconds)

    def record_calls(self, count: int, seconds: float) -> None:
        """Learn from `count` calls that took `seconds` in all."""
        sample = max(seconds / count, 1e-9)
        mean = self._call_time
        self._call_time = sample if mean is None else mean + _SMOOTHING * (sample - mean)
