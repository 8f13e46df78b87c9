"""From a user's function, typed or plain, to a `HandlerFunc`."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from headrace import _json
from headrace._context import HandlerFunc
from headrace._errors import HeadraceError, Reject
from headrace._message import Message, as_bytes
from headrace._signature import Signature
from headrace._uuids import derived_uuid


class Function:
    """A function whose signature has been checked, and whose input can be decoded."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.signature = Signature(func)
        self._decode = reader_for(self.signature.takes)

    def as_handler(self, identity: str, concurrency: int) -> HandlerFunc:
        """Decode, call, and turn the result into addressed messages."""
        call = self.signature.as_async(concurrency)
        decode, takes_message = self._decode, self.signature.takes_second

        async def handle(message: Message) -> Sequence[Message]:
            argument = message if decode is None else decode(message)
            result = await (call(argument, message) if takes_message else call(argument))
            return () if result is None else _outputs_of(result, message, identity)

        return handle


def reader_for(kind: Any) -> Callable[[Message], Any] | None:
    """What turns a message into a `kind`; None if that is the message itself."""
    if kind is Message:
        return None
    if kind is bytes:
        return attrgetter("payload")
    if kind is str:
        return lambda message: message.payload.decode("utf-8", "surrogateescape")
    decode = _json.decoder_for(kind)
    return lambda message: decode(message.payload)


def _outputs_of(result: object, source: Message, identity: str) -> Sequence[Message]:
    if type(result) is not bytes:
        if isinstance(result, Message):
            return stamped([result], source, identity)
        if isinstance(result, (list, tuple)) and all(isinstance(m, Message) for m in result):
            return stamped(result, source, identity)
        try:
            result = as_bytes(result) if isinstance(result, (bytes, str)) else _json.encode(result)
        except HeadraceError as error:
            raise Reject(f"the function's result cannot be published: {error}") from None
    return [Message.received(result, uuid=_uuid_for(0, source, identity), key=source.key)]


def stamped(outputs: Sequence[Message], source: Message, identity: str) -> list[Message]:
    """The outputs, with the source's key and a repeatable uuid where they have none."""
    result = list(outputs)
    for index, output in enumerate(result):
        if output._uuid is None or (output.key is None and source.key is not None):
            uuid = output._uuid or _uuid_for(index, source, identity)
            # A copy, since the function may return the same object from every call.
            output = result[index] = output._copy_as(uuid)
            if output.key is None:
                output.key = source.key
    return result


def _uuid_for(index: int, source: Message, identity: str) -> str:
    return derived_uuid(f"{identity}\0{source._uuid}\0{index}")
