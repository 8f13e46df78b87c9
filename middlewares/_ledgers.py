"""Which messages are done, and which another process has claimed, kept here or in a store."""

import math
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import TypeVar

import anyio

from headrace import Backoff, BrokerError, Message, RetryLater
from headrace.backend import Change, Lease, release
from headrace.lowlevel import HandlerContext, task_group
from headrace.middlewares._shared_store import SharedStore

T = TypeVar("T")

_CAPACITY = 100_000
_LEASE = 10.0
_BACKOFF = Backoff(initial=0.05, maximum=2.0)
_DONE = b"done"


class Claim(Enum):
    """The answer to a claim."""

    GRANTED = auto()
    TAKEN = auto()
    DONE = auto()


class LocalLedger:
    """Remembers a bounded number of keys, each for `ttl` seconds."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._expiries: OrderedDict[str, float] = OrderedDict()

    async def claim(self, key: str, message: Message, context: HandlerContext) -> Claim:
        """Ask to handle `key`, which nobody in this process is handling."""
        return Claim.DONE if self._expiries.get(key, -math.inf) > monotonic() else Claim.GRANTED

    async def settle(self, key: str, done: bool, context: HandlerContext) -> None:
        """End a claim that was granted."""
        if not done:
            return
        expiries, now = self._expiries, monotonic()
        while expiries and next(iter(expiries.values())) <= now:
            expiries.popitem(last=False)
        if len(expiries) >= _CAPACITY:
            expiries.popitem(last=False)
            context.log.warning(
                "Deduplicate is full, and forgets keys before their ttl",
                capacity=_CAPACITY,
                hint="shorten ttl, or pass store=",
            )
        expiries[key] = now + self._ttl

    def running(self) -> AbstractAsyncContextManager[None]:
        """It has nothing to do in the background."""
        return nullcontext()


class SharedLedger:
    """A key's record holds "done", or else the token of the process that has claimed it.

    A claim is a lease, so that one whose process has died passes to another.
    """

    def __init__(self, ttl: float, store: SharedStore) -> None:
        self._store = store
        token = secrets.token_hex(8).encode()
        self._claimed = {"": token}
        self._claim = Change(expect={"": None}, put=self._claimed, ttl=_LEASE)
        self._renewal = Change(expect=self._claimed, put=self._claimed, ttl=_LEASE)
        self._release = Change(expect=self._claimed, delete=[""])
        self._record = Change(put={"": _DONE}, ttl=ttl)
        # A call goes on through an outage, since cancelling it would make a repeat certain.
        self._lease = Lease[str](_LEASE, gave_up=lambda _: None, is_exclusive=lambda _: False)

    async def claim(self, key: str, message: Message, context: HandlerContext) -> Claim:
        """Ask to handle `key`, which nobody in this process is handling."""
        with context.unless_stopping():
            claim = await self._patiently(partial(self._try_claim, key), context)
        if claim is Claim.GRANTED:
            self._lease.held[key] = message
        return claim

    async def settle(self, key: str, done: bool, context: HandlerContext) -> None:
        """End a claim that was granted. A close gives up on a store that is down."""
        try:
            if done:
                with suppress(RetryLater):
                    await self._patiently(partial(self._write, key, self._record), context)
            else:
                await release(partial(self._write, key, self._release))
        finally:
            del self._lease.held[key]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep claims alive during the block, however long their calls take."""
        async with self._store.using(_space_of("0" * 32)), self._lease.kept(self._renew):
            yield

    async def _try_claim(self, key: str) -> Claim:
        if await self._write(key, self._claim):
            return Claim.GRANTED
        found = (await self._store.link.get().read_records(_space_of(key), [""])).values
        # The claim is ours if the reply to an earlier try was lost.
        if found == self._claimed and await self._write(key, self._renewal):
            return Claim.GRANTED
        return Claim.DONE if found.get("") == _DONE else Claim.TAKEN

    async def _renew(self) -> None:
        async def renew(key: str) -> None:
            with suppress(BrokerError):  # Another key's server may be well.
                await self._write(key, self._renewal)

        async with task_group() as tasks:
            for key in list(self._lease.held):
                tasks.start_soon(renew, key)

    async def _write(self, key: str, change: Change) -> bool:
        return await self._store.link.get().write_records(_space_of(key), change)

    async def _patiently(self, step: Callable[[], Awaitable[T]], context: HandlerContext) -> T:
        """Wait out an outage, unless the handler begins to stop."""
        failures = 0
        while True:
            try:
                return await step()
            except BrokerError as error:
                self._store.failed(error)
            if context.stopping:
                raise RetryLater(0)
            await anyio.sleep(_BACKOFF.delay(failures := failures + 1))


def _space_of(key: str) -> str:
    return f"headrace:deduplicate:v1:{key}"
