"""Dropping copies of a message that has been handled."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING

import anyio

from headrace import HandlerFunc, Message, RetryLater
from headrace.backend import Store
from headrace.lowlevel import (
    HandlerContext,
    check_callable,
    check_duration,
    delivery_of,
    handler_context,
)
from headrace.middlewares._attempts import stop_if_withdrawn
from headrace.middlewares._keys import Key, key_bytes
from headrace.middlewares._ledgers import Claim, LocalLedger, SharedLedger
from headrace.middlewares._shared_store import SharedStore

if TYPE_CHECKING:
    from redis.asyncio import Redis

_WAIT_FOR_COPY = 0.25


class Deduplicate:
    """Acks, without a call, a copy of a message that its group has already handled.

    A message counts as handled once its outputs are stored, and never if it was poisoned. A copy
    that arrives before then waits for the outcome.

    If the process that has the first copy dies, or loses its store, another can take the copy after
    10 seconds.

    Args:
        ttl: For how many seconds a handled message is remembered.
        key: Gives what copies have in common, by default the uuid; or None to let a message pass.
        store: A bus or its URL, to remember across processes and restarts. While it is down,
            messages wait. Without it, the newest 100,000 keys are kept in this process.
        redis: In place of `store`, a Redis URL or client.
    """

    def __init__(
        self,
        ttl: float | timedelta = 3600.0,
        *,
        key: Callable[[Message], Key | None] | None = None,
        store: Store | str | None = None,
        redis: str | Redis | None = None,
    ) -> None:
        ttl = check_duration("ttl", ttl)
        if key is not None:
            check_callable("key", key, "message")
        self._key = key or (lambda message: message.uuid)
        shared = SharedStore("Deduplicate", store, redis)
        self._ledger = SharedLedger(ttl, shared) if shared.link else LocalLedger(ttl)
        self._in_flight: dict[str, Message] = {}
        self._entered: dict[int, AbstractAsyncContextManager[None]] = {}

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()
        # Every private reader is meant to get every message, so each is a group to itself.
        group = context.info.group or secrets.token_hex(16)
        scope = key_bytes(f"{group}\0{context.info.subscribe_topic}\0", "Deduplicate")

        async def deduplicate(message: Message) -> Sequence[Message]:
            if (mark := self._key(message)) is None:
                return await handle(message)
            key = blake2b(scope + key_bytes(mark, "Deduplicate"), digest_size=16).hexdigest()
            if not await self._claim(key, message, context):
                return ()
            stop_if_withdrawn(message)
            if delivery_of(message) is not None:
                return await handle(message)
            done = False  # With no router, nothing else will settle the message.
            try:
                outputs, done = await handle(message), message.acked is not False
                return outputs
            finally:
                await self._settle(key, message, context, done)

        return deduplicate

    async def __aenter__(self) -> None:
        # By task, since each router that uses this middleware enters it in a task of its own.
        running = self._ledger.running()
        await running.__aenter__()
        self._entered[anyio.get_current_task().id] = running

    async def __aexit__(self, *exc_info: object) -> None:
        await self._entered.pop(anyio.get_current_task().id).__aexit__(None, None, None)

    async def _claim(self, key: str, message: Message, context: HandlerContext) -> bool:
        """Whether to handle the message. Raises `RetryLater` if a copy is being handled."""
        if (holder := self._in_flight.get(key)) is not None:
            if holder is message:  # A `Retry` further out is calling again.
                return True
            raise RetryLater(_WAIT_FOR_COPY)
        self._in_flight[key] = message
        claim = None
        try:
            claim = await self._ledger.claim(key, message, context)
        finally:
            if claim is not Claim.GRANTED:
                del self._in_flight[key]
        if claim is Claim.TAKEN:
            raise RetryLater(_WAIT_FOR_COPY)
        if claim is Claim.GRANTED:
            message.on_settled(partial(self._settle, key, message, context))
        return claim is Claim.GRANTED

    async def _settle(
        self, key: str, message: Message, context: HandlerContext, acked: bool
    ) -> None:
        poisoned = (delivery := delivery_of(message)) is not None and delivery.poisoned
        try:
            await self._ledger.settle(key, acked and not poisoned, context)
        finally:
            del self._in_flight[key]
