"""Sparing a chat the replies that it already has, when a later one failed. No I/O.

A failed publish makes the router call the function again, and publish all its outputs again. The
router gives those the same version 8 uuids each time, which is how they are known here. Any other
message that is published twice is sent twice. So is an output, if no publish has failed since.
"""

from collections import OrderedDict

from headrace import Message
from headrace.lowlevel import fork_safe_lock

_MOST = 10_000

_lock = fork_safe_lock()


class Repeats:
    """The calls that were lately made for handlers' outputs. Any thread may use it."""

    def __init__(self) -> None:
        self._failures = 0
        self._made: OrderedDict[int, int] = OrderedDict()  # with the failures until then

    def note_failure(self) -> None:
        """A publish has failed, so outputs may come again."""
        with _lock:
            self._failures += 1

    def note(self, method: str, message: Message, part: int) -> None:
        """This part of the message has been sent, or skipped as a repeat."""
        if len(message.uuid) == 36 and message.uuid[13:15] == "-8":
            key = _key(method, message, part)
            with _lock:
                self._made[key] = self._failures
                self._made.move_to_end(key)
                if len(self._made) > _MOST:
                    self._made.popitem(last=False)

    def has(self, method: str, message: Message, part: int) -> bool:
        """Whether this part was sent before a publish failed."""
        with _lock:
            return self._made.get(_key(method, message, part), self._failures) < self._failures


def _key(method: str, message: Message, part: int) -> int:
    return hash((method, message.uuid, message.payload, part))
