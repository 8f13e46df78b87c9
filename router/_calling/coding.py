"""Reading and writing payloads through a codec, whose outages spend no attempt."""

from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any, TypeVar

import anyio

from headrace._calling.payloads import NAMELESS, unpublishable
from headrace._codec import Codec, uuid_of_output
from headrace._context import Context, current_context
from headrace._errors import BrokerError, HeadraceError, Reject, RetryLater, describe
from headrace._events import NAME, bare, name_in, taken_by
from headrace._message import Message
from headrace._values import members_of
from headrace.backend import retry

T = TypeVar("T")

_PAUSE = 0.5


class Decoder:
    """Reads messages as one annotation, which may allow None or be a union of events."""

    def __init__(self, kind: Any) -> None:
        members = [member for member in members_of(bare(kind)) if member is not NoneType]
        self._events = taken_by(kind)
        self._may_be_none = NoneType in members_of(bare(kind))
        self._kind = members[0] if self._may_be_none and len(members) == 1 else kind

    def check(self, codec: Codec) -> None:
        """Have the codec refuse what it can never decode."""
        if hasattr(codec, "check_type"):
            for kind in self._events.values() or [self._kind]:
                codec.check_type(kind)

    async def decode(self, message: Message, codec: Codec, topic: str) -> Any:
        """The message's value. Raises `Reject`."""
        name = name_in(message.metadata)
        # A Kafka tombstone is empty, but so is a Protobuf message that has only defaults.
        if (is_none := self._may_be_none and not message.payload) and not name:
            return None
        if len(self._events) > 1:
            name = name or await _ask_name(message, codec, topic, self._events)
            if name not in self._events:
                raise Reject(f"the event {name[:200]!r} was not expected" if name else NAMELESS)
        try:
            return await codec.decode(message, self._events.get(name or "", self._kind), topic)
        except Reject:
            if is_none:
                return None
            raise


async def name_event(message: Message, context: Context, events: Mapping[str, Any]) -> None:
    """Put the name that only the codec can find in the metadata, where all else looks for it."""
    assert context.codec is not None
    if message.payload and not name_in(message.metadata):
        asking = _ask_name(message, context.codec, context.topic, events)
        if name := await put_off_in_outage(asking, message):
            message.metadata[NAME] = name


async def encode(value: object, codec: Codec, topic: str) -> Message:
    """A result or a request as a message."""
    if isinstance(value, Message):
        return value
    if isinstance(value, bytes):
        return Message(value)
    return await codec.encode(value, topic)


async def encode_outputs(result: object, source: Message, context: Context) -> Sequence[Message]:
    """The messages for what a function returned. Each value in a list is a message."""
    messages = []
    for index, part in enumerate(result if isinstance(result, list | tuple) else [result]):
        token = uuid_of_output.set(context.output_uuid(source, index))
        try:
            messages.append(await put_off_in_outage(_encode_output(part, context), source))
        finally:
            uuid_of_output.reset(token)
    return context.fill_in(messages, source)


async def put_off_in_outage(coding: Awaitable[T], message: Message) -> T:
    """Await a codec's work. If the codec cannot do it now, raise `RetryLater`."""
    try:
        return await coding
    except BrokerError as error:
        if error.permanent:
            raise
        _log_outage(error)
    except anyio.get_cancelled_exc_class():
        # Otherwise middleware has timed the call out, which is not the message's fault either.
        if message.withdrawn or current_context().stopping:
            raise
    if message._delivery is not None:
        message._delivery.stays = True
    raise RetryLater(_PAUSE)


async def _encode_output(value: object, context: Context) -> Message:
    assert context.codec is not None
    # With nowhere to publish it is a reply, whose schema is not the request's.
    step = partial(encode, value, context.codec, context.publish_to or f"{context.topic}.replies")
    try:
        try:
            return await step()
        except BrokerError:
            if not _is_routed():
                raise
        # The function has done its work, so the result waits here, and it is not called again.
        with context.unless_stopping():
            return await retry(step, _log_outage)
    except (BrokerError, RetryLater):
        raise
    except HeadraceError as error:
        raise unpublishable(error) from None


async def _ask_name(message: Message, codec: Any, topic: str, events: Mapping[str, Any]) -> Any:
    return await codec.event_name(message, topic, events) if hasattr(codec, "event_name") else None


def _is_routed() -> bool:
    """False in a worker process, which hears of no stop."""
    return current_context().subscriber is not None


def _log_outage(error: BrokerError, _failures: int = 1) -> None:
    current_context().log.warning("the codec is waiting out an outage", error=describe(error))
