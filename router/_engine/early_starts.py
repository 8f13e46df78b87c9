"""Several messages of one key in one batch.

A message normally starts once the one ahead of it in its lane is acked. But while that one waits in
a batch which is still gathering, the next may start early and join it there. The early attempt ends
only in its turn: its outputs and its ack wait until the message ahead is acked for that same batch.
Otherwise the attempt is void, spends nothing, and the message waits in its lane as before.
"""

from collections import deque
from collections.abc import Callable

from headrace._engine.held import EarlyStart, Gathering, Held
from headrace._engine.lanes import Lanes
from headrace._errors import RetryLater
from headrace._message import Message


class OutOfTurn(RetryLater):
    """Ends an early attempt that cannot stand."""

    def __init__(self) -> None:
        super().__init__(0)


class EarlyStarts:
    """Offers messages their early start, and ends those attempts in order.

    Args:
        settle: Ends an attempt with an error.
    """

    def __init__(
        self,
        lanes: Lanes[Held],
        on_runnable: Callable[[], object],
        settle: Callable[[Message, Exception], None],
    ) -> None:
        self._lanes = lanes
        self._on_runnable = on_runnable
        self._settle = settle
        self._due: deque[Held] = deque()

    def joined(self, held: Held, batch: Gathering) -> None:
        """The message has its place in the batch, so the next of each of its keys may start."""
        held.batch = batch
        if held.followers and batch.is_open:
            for follower in held.followers:
                self._lanes.offer(follower)
            self._on_runnable()

    def admitted(self, held: Held) -> None:
        """Offer a fetched message an early start, if the one ahead has joined a batch by now."""
        if _open_batch_ahead_of(held) is not None:
            self._lanes.offer(held)

    def begin(self, held: Held) -> bool:
        """Whether a message that was offered an early start may still have it."""
        batch = _open_batch_ahead_of(held)
        if batch is None or not held.unacked or held.is_for_others:
            self._lanes.put_back(held)
            return False
        held.early = EarlyStart(batch)
        return True

    def wait_for_turn(
        self, held: Held, finish: Callable[[], None], error: Exception | None
    ) -> None:
        """An early call has ended. Call `finish` in the message's turn, unless it is void."""
        early = held.early
        assert early is not None
        early.finish = finish
        if early.is_void or isinstance(error, OutOfTurn):
            early.is_void = True
            self._end(held)
        elif error is None and held.batch is None:  # Middleware skipped it. The next goes on.
            self.joined(held, early.batch)

    def ahead_ended(self, ahead: Held, followers: list[Held], acked: bool) -> None:
        """An attempt has been concluded, which decides those that started early behind it."""
        for held in followers:
            if (early := held.early) is None or early.is_void:
                continue
            early.is_void = not acked or ahead.batch is not early.batch
            if early.finish is not None:
                self._end(held)
            elif not early.is_void:
                held.early = None

    def _end(self, held: Held) -> None:
        """In a loop, since each end leads to the next, and a key may fill the whole batch."""
        self._due.append(held)
        if len(self._due) > 1:
            return
        while self._due:
            held = self._due[0]
            early, message = held.early, held.current
            assert early is not None
            assert early.finish is not None
            assert message is not None
            if early.is_void:
                message._acked = False
                self._settle(message, OutOfTurn())
            else:
                held.early = None
                early.finish()
            self._due.popleft()


def _open_batch_ahead_of(held: Held) -> Gathering | None:
    batch = held.ahead.batch if held.blockers and held.ahead is not None else None
    return batch if batch is not None and batch.is_open else None
