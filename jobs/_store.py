"""What a queue needs of the place that keeps its jobs.

A store runs what `Commands` defines: each has a name and plain arguments, is atomic, and gives
plain data. Redis runs the same in Lua, and a test holds the two to the same replies.

A submission may first wait in the store's inbox, where it costs little and needs no lock. Each
later call admits a bounded part of the inbox.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any, Literal

import anyio
import msgspec

from headrace import Message
from headrace.backend import Merger, StoreLink
from headrace.lowlevel import Steps

EVERY = 2**31 - 1
LARGEST_REQUEST = 16 * 2**20
TEXT_PER_CALL = 4 * 2**20
COMMANDS_PER_CALL = 500
FOR_EVER = 100 * 365 * 86400  # seconds; much more would lose digits in Redis
_LONGEST_JOB = 30 * 86400  # seconds for which a step's result lasts, beyond `keep_for`
TOO_NEW = "a later release of headrace has written this job queue: upgrade headrace"

Command = tuple[Any, ...]
Call = tuple[bool, Sequence[Command]]
"""Whether the commands need an empty inbox, and the commands."""

Channel = Literal["changes", "work"]
"""Tells the id of each job that changes; or "ready" and "ended", if workers have one to see to."""

Listener = Callable[[str | None], None]
"""Gets each event, or None when some may have been missed. Any thread may call it."""


class Options(msgspec.Struct, array_like=True):
    """What the jobs of one submission share. With their ids, keys and requests, it is stored JSON.

    Attributes:
        fresh: Whether the ids were just made, so that none can be known.
        superseded: The requests that a retried job had taken over.
        after: The pages of ids of its `inputs`.
    """

    fresh: bool
    owner: str = ""
    priority: int = 0
    delay: int = 0
    ttl: int = 0
    supersede: bool = False
    superseded: str = ""
    inputs: int = 0
    after: list[str] = []


class JobStore:
    """Keeps one queue's jobs in a backend. Its calls raise `BrokerError`."""

    def __init__(self, link: StoreLink, queue: str, keep_for: int) -> None:
        self.link, self.queue, self.keep_for = link, queue, keep_for
        self._merger: Merger[Call, Any] = Merger(self._send, share_of)

    @property
    def backend(self) -> Any:
        return inspect.unwrap(self.link.get())  # type: ignore[arg-type]

    def run(self, *commands: Command) -> Awaitable[list[Any]]:
        """Take the commands together, in order, and give their replies."""
        return self._call((False, commands))

    async def ask(self, *commands: Command) -> list[Any]:
        """As `run`, once all that has been submitted so far has left the inbox."""
        if not isinstance(replies := await self._call((True, commands)), int):
            return replies  # type: ignore[no-any-return]
        while replies and isinstance(await self._call((True, ())), int):
            replies -= 1
        return await self.run(*commands)

    @asynccontextmanager
    async def listening(self, channel: Channel, listener: Listener) -> AsyncIterator[None]:
        """Tell `listener` of the channel's events during the block."""
        # No task group, since the block may end in another task than it began in.
        task = asyncio.create_task(self._listen(channel, listener), context=Context())
        try:
            yield
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    def steps_of(self, message: Message) -> Steps:
        """Where the results of a job's steps are kept."""
        ttl = self.keep_for / 1000 + _LONGEST_JOB
        return Steps(self.link.get(), f"job\0{self.queue}\0{message.uuid}", ttl)

    async def queues(self) -> list[str]:
        """The names of all the queues in this store."""
        raise NotImplementedError

    async def aclose(self) -> None:
        """Wait for the calls that are under way, and close what was opened from a URL."""
        await self._merger.wait_idle()
        await self.link.aclose()

    def _call(self, call: Call) -> Awaitable[Any]:
        return self._merger.call("", call)

    async def _send(self, kind: str, calls: list[Call]) -> list[Any]:
        """Each call's replies; or if it was not taken, how many submissions the inbox has."""
        raise NotImplementedError

    async def _listen(self, channel: Channel, listener: Listener) -> None:
        raise NotImplementedError


def share_of(call: Call) -> float:
    """How much of one round trip a call fills."""
    count = text = 0
    for command in call[1]:
        if command[0] == "submit":
            count, text = count + command[2], text + len(command[1])
        else:
            count += 1
            text += len(command[2]) if command[0] in ("receive", "finish", "fail") else 0
    return count / COMMANDS_PER_CALL + text / TEXT_PER_CALL


def milliseconds(seconds: float) -> int:
    """A duration as commands take it. Only 0 becomes 0."""
    return max(round(min(seconds, FOR_EVER) * 1000), int(seconds > 0))
