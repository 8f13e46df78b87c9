"""Asking another service, and waiting for its reply."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from datetime import timedelta
from functools import partial
from typing import Any, Final, Self, TypeVar, overload

import anyio
from anyio.abc import TaskGroup

from headrace._call import carried_metadata
from headrace._calling.coding import Decoder, encode
from headrace._calling.payloads import bare_message, reader_for
from headrace._checks import check_backend, check_duration, check_name
from headrace._codec import Codec, check_codec
from headrace._errors import BrokerError, LifecycleError, Reject, RemoteError
from headrace._log import Log
from headrace._loops import EventLoop
from headrace._message import Message
from headrace._tasks import background
from headrace._uuids import random_uuid
from headrace.backend import Publisher, Subscription, TrimsTopics, retry

T = TypeVar("T")

_FETCH = 1000
_PAUSE_AFTER_NOTHING = 0.05
_KEPT_FOR = 60.0  # seconds; a reply is read at once, unless its reader is cut off
_TRIM_INTERVAL = 10.0


class ReplyMetadata:
    """The metadata names of requests and replies. The first three are Watermill's.

    Attributes:
        ID: On a request, and with the same value on its reply.
        HAS_ERROR: On a reply: "1" if the request was rejected, else "0".
        ERROR: Why it was rejected.
        DEADLINE: On a request: when its caller stops waiting, in epoch seconds.
        NO_RESULT: On a reply, if the function returned nothing.
    """

    ID: Final = "_watermill_requestreply_op_id"
    HAS_ERROR: Final = "_watermill_requestreply_has_error"
    ERROR: Final = "_watermill_requestreply_error"
    DEADLINE: Final = "_headrace_deadline"
    NO_RESULT: Final = "_headrace_no_result"


class Requester:
    """Sends requests to handlers that have the `Reply` middleware, and waits for their replies.

    It reads each reply topic once, from the first request until it is closed, as leaving
    `async with` does. Any thread or event loop may use it, and each loop gets its own readers.

    It passes on the running call's trace and correlation id. Without an event loop, use it through
    `blocking`. Under trio, it must be entered with `async with`.

    Args:
        bus: Where requests and replies travel. It stays yours to close.
        reply_topic: The topic of all replies, in place of `<topic>.replies`.
        codec: The format of requests and replies, in place of JSON.
    """

    def __init__(
        self, bus: Publisher, *, reply_topic: str | None = None, codec: Codec | None = None
    ) -> None:
        for method in ("publish", "subscribe"):
            check_backend("bus", bus, method)
        check_codec(codec)
        self._bus = bus
        self._codec = codec
        self._reply_topic = None if reply_topic is None else check_name("reply_topic", reply_topic)
        self._readers: dict[tuple[object, str], _Reader] = {}
        self._exits = AsyncExitStack()
        self._trio_tasks: TaskGroup | None = None

    @overload
    async def request(
        self,
        topic: str,
        value: object,
        *,
        reply: type[T],
        timeout: float | timedelta = ...,
        key: str | None = ...,
        reply_topic: str | None = ...,
    ) -> T: ...
    @overload
    async def request(
        self,
        topic: str,
        value: object,
        *,
        reply: Any = ...,
        timeout: float | timedelta = ...,
        key: str | None = ...,
        reply_topic: str | None = ...,
    ) -> Any: ...
    async def request(
        self,
        topic: str,
        value: object,
        *,
        reply: Any = Any,
        timeout: float | timedelta = 5.0,
        key: str | None = None,
        reply_topic: str | None = None,
    ) -> Any:
        """Publish `value` as a handler's result would be, and return the reply.

        A result of None or `[]` arrives as None, if `reply` allows that. A request that the handler
        cannot decode is rejected. One that is poisoned, or that middleware skips, gives a
        `RemoteError` or no reply.

        Args:
            topic: Where the request goes.
            value: A `Message`, bytes, text, or anything for `Message.of`.
            reply: What the reply is read as, like a handler's first parameter. None ignores it.
            timeout: How long to wait in all. A request that is still queued then is dropped.
            key: Requests that share a key are handled one at a time, in order.
            reply_topic: In place of this requester's.

        Raises:
            RemoteError: The handler rejected the request.
            Reject: The reply cannot be read as `reply`.
            TimeoutError: No reply came in time. The request may still have had its effect.
        """
        seconds = check_duration("timeout", timeout)
        reply_topic = reply_topic or self._reply_topic or f"{check_name('topic', topic)}.replies"
        codec = None if reply in (None, Message, bytes) else self._codec
        read = (lambda _: None) if reply is None or codec else reader_for(reply)
        if codec is not None:
            (decoder := Decoder(reply)).check(codec)
        with anyio.move_on_after(seconds):
            if self._codec is not None:
                value = await encode(value, self._codec, topic)
            request = _request_of(value, key, seconds)
            reader = self._reader_of(check_name("reply_topic", reply_topic))
            answer = await reader.ask(request, partial(self._bus.publish, topic))
            result = _result_of(answer, read)
            if codec is None or ReplyMetadata.NO_RESULT in answer.metadata:
                return result
            # The request has had its effect, so its reply is kept through the codec's outage.
            return await retry(
                partial(decoder.decode, answer, codec, f"{topic}.replies"), lambda *_: None
            )
        raise TimeoutError(f"no reply to a request on {topic!r} came in {seconds:g} s")

    async def aclose(self) -> None:
        """Stop reading replies, and fail the requests that wait. A later request starts again."""
        here = EventLoop().native
        for (loop, _), reader in list(self._readers.items()):
            reader.stop()
            if loop is here:
                await reader.ended.wait()

    async def __aenter__(self) -> Self:
        if not EventLoop().is_asyncio:
            self._trio_tasks = await self._exits.enter_async_context(background())
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        try:
            await self.aclose()
        finally:
            self._trio_tasks = None
            await self._exits.aclose()
        return None

    def _reader_of(self, topic: str) -> "_Reader":
        loop = EventLoop()
        if (reader := self._readers.get(key := (loop.native, topic))) is None:
            if not loop.is_asyncio and self._trio_tasks is None:
                raise LifecycleError("under trio, use a Requester inside `async with`")
            # It is listed first, since an eager task can end before `create_task` returns.
            reader = self._readers[key] = _Reader(self._bus, topic, lambda: self._readers.pop(key))
            if loop.is_asyncio:
                # A bare task, since no block need enclose a requester's users. Its loop ends it.
                reader.task = asyncio.create_task(reader.run(), context=Context())
            elif self._trio_tasks is not None:
                self._trio_tasks.start_soon(reader.run)
        return reader


class _Reader:
    """One reply topic, on one event loop."""

    task: object

    def __init__(self, bus: Any, topic: str, on_end: Callable[[], object]) -> None:
        self.ended = anyio.Event()
        self._bus = bus
        self._topic = topic
        self._on_end = on_end
        self._log = Log(topic=topic)
        self._loop = EventLoop()
        self._scope = anyio.CancelScope()
        self._subscribed = anyio.Event()
        self._waiting: dict[str, anyio.Event] = {}
        self._replies: dict[str, Message] = {}
        self._error: Exception | None = None

    async def ask(self, request: Message, publish: Callable[[Message], Any]) -> Message:
        name = request.metadata[ReplyMetadata.ID]
        self._waiting[name] = answered = anyio.Event()
        try:
            if not self._subscribed.is_set():
                await self._subscribed.wait()
            if not self.ended.is_set():
                await publish(request)
                await answered.wait()
            if name in self._replies:
                return self._replies[name]
        finally:
            del self._waiting[name]
            self._replies.pop(name, None)
        if self._error is None:
            raise LifecycleError("the Requester or its backend was closed before the reply came")
        reason = f"cannot read replies on {self._topic!r}: {self._error}"
        raise BrokerError(reason) from self._error

    def stop(self) -> None:
        self._loop.call(self._scope.cancel)

    async def run(self) -> None:
        try:
            with self._scope:
                async with self._bus.subscribe(self._topic) as subscription, background(self._trim):
                    self._subscribed.set()
                    await self._read(subscription)
        except anyio.EndOfStream:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._on_end()
            for event in (self.ended, self._subscribed, *self._waiting.values()):
                event.set()

    async def _read(self, subscription: Subscription) -> None:
        # Not through the engine's `Broker`, which rides out the cancellation that ends a loop.
        while True:
            replies = await retry(partial(subscription.fetch, _FETCH), self._failed)
            for reply in replies:  # Most may be for other requesters.
                name = reply.metadata.get(ReplyMetadata.ID, "")
                if (answered := self._waiting.get(name)) is not None:
                    self._replies.setdefault(name, reply)
                    answered.set()
            if replies:
                await retry(partial(subscription.commit, replies), self._failed)
            else:
                await anyio.sleep(_PAUSE_AFTER_NOTHING)  # A backend that never waits must not spin.

    def _failed(self, error: BrokerError, _failures: int) -> None:
        self._log.warning("could not read replies; trying again", error=str(error))

    async def _trim(self) -> None:
        while isinstance(self._bus, TrimsTopics):
            try:
                await self._bus.trim(self._topic, _KEPT_FOR)
            except BrokerError as error:
                self._log.warning("could not trim a reply topic", error=str(error))
            await anyio.sleep(_TRIM_INTERVAL)


def _request_of(value: object, key: str | None, timeout: float) -> Message:
    if isinstance(value, Message):
        request = value.copy()
        request.key = request.key if key is None else key
    elif isinstance(value, bytes | str):
        request = bare_message(value, None, key)
    else:
        request = Message.of(value, key=key)
    request.metadata = carried_metadata() | request.metadata
    request.metadata[ReplyMetadata.ID] = random_uuid()
    request.metadata[ReplyMetadata.DEADLINE] = f"{time.time() + timeout:.3f}"
    return request


def _result_of(reply: Message, read: Callable[[Message], Any] | None) -> Any:
    if reply.metadata.get(ReplyMetadata.HAS_ERROR) == "1":
        raise RemoteError(reply.metadata.get(ReplyMetadata.ERROR, ""))
    if read is None:
        return reply
    if ReplyMetadata.NO_RESULT in reply.metadata:  # The function returned None, or an empty list.
        with suppress(Reject):
            return None if (result := read(Message("null"))) in (b"null", "null") else result
        return read(Message("[]"))
    try:
        return read(reply)
    except Reject:
        for empty in ("[]", "{}") if reply.payload == b"null" else ():  # Go's nil slice or map
            with suppress(Reject):
                if (result := read(Message(empty))) in ([], (), set(), {}):
                    return result
        raise
