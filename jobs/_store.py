"""What a queue needs of the place that keeps its jobs.

A store takes steps. `Ledger` defines them: each has a name and plain arguments, is atomic, and
gives plain data. Redis takes the same steps in Lua, and a test holds the two to the same replies.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

import msgspec

from headrace import Message

JOB_ID = "job_id"

ADMIT, HOLD, ACK = 0, 1, 2
"""What to do with a message of the queue's topic."""

Step = tuple[Any, ...]
Channel = Literal["changes", "work"]
"""Tells the id of each job that changes; or "ready" and "ended", if workers have one to see to."""

_STEPS_PER_CALL = 500
_TEXT_PER_CALL = 4 * 2**20
_FOR_EVER = 100 * 365 * 86400  # Much more would lose digits in Redis.


class Store(Protocol):
    """Keeps one queue's jobs."""

    def take(self, *steps: Step) -> Awaitable[list[Any]]:
        """Take the steps together, in order, and give their replies. Raises `BrokerError`."""

    def listening(
        self, channel: Channel, callback: Callable[[str | None], None]
    ) -> AbstractAsyncContextManager[None]:
        """Have `callback` called with each event.

        It gets None when some may have been missed, and may be called from any thread.
        """

    async def aclose(self) -> None:
        """Let go of any connections of its own."""


def share_of(steps: Sequence[Step]) -> float:
    """How much of one round trip the steps fill."""
    text = sum([len(step[2]) for step in steps if step[0] in ("admit", "finish")])
    return len(steps) / _STEPS_PER_CALL + text / _TEXT_PER_CALL


def milliseconds(seconds: float) -> int:
    """A duration as steps take it. Only 0 becomes 0."""
    return max(round(min(seconds, _FOR_EVER) * 1000), int(seconds > 0))


def valid_text(text: str) -> str:
    """Text as steps take it: without surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def job_id_of(message: Message) -> str:
    """The id of the job that a message of the queue's topic stands for."""
    return valid_text(message.metadata.get(JOB_ID) or message.uuid)


def admission(message: Message, *, from_topic: bool) -> Step:
    """The step that stores a job's message."""
    payload = message.payload.decode("utf-8", "surrogateescape")
    fields = [message.uuid, message.metadata, message.key, payload]
    try:
        request = msgspec.json.encode(fields).decode()
    except UnicodeError:  # Only the slower library can write and read surrogates.
        request = json.dumps(fields)
    return "admit", job_id_of(message), request, valid_text(message.key or ""), from_topic


def stored_message(request: str) -> Message:
    """The message that `admission` stored."""
    try:
        uuid, metadata, key, text = msgspec.json.decode(request)
    except msgspec.DecodeError:
        uuid, metadata, key, text = json.loads(request)
    payload = text.encode("utf-8", "surrogateescape")
    return Message.received(payload, uuid=uuid, metadata=metadata, key=key)
