"""CloudEvents with JSON data, in binary and structured mode."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from headrace import ArgumentError, Message, Reject
from headrace.backend import decode_text, encode_text
from headrace.lowlevel import as_event, check_arrival, check_name, needs_extra, output_uuid

with needs_extra("cloudevents"):
    from cloudevents.core.bindings import kafka
    from cloudevents.core.exceptions import BaseCloudEventException
    from cloudevents.core.v1.event import CloudEvent

__all__ = ["CloudEvents"]

_PREFIX = re.compile(r"(?i)^(?:ce[_-]|cloudevents[_:])")
_INVALID = (BaseCloudEventException, ValueError, TypeError, AttributeError, OverflowError)


class _Envelope(msgspec.Struct):
    """The data's own bytes, since the SDK would round its long numbers."""

    data: msgspec.Raw = msgspec.Raw(b"null")


class CloudEvents:
    """A codec for CloudEvents. It reads both modes, with any broker's header prefix.

    A function takes and returns the data, or the SDK's `CloudEvent` for the attributes too.

    A repeated call gives its result the same `id`.

    Args:
        source: The `source` of what it writes. The `type` is the event's name, or else the class's.
        mode: "binary" writes the attributes as headers, and "structured" in the payload.
        prefix: Begins those headers' names. RabbitMQ and NATS clients expect "ce-".
    """

    def __init__(
        self,
        source: str,
        *,
        mode: Literal["binary", "structured"] = "binary",
        prefix: Literal["ce_", "ce-"] = "ce_",
    ) -> None:
        if mode not in ("binary", "structured"):
            raise ArgumentError(f"mode must be 'binary' or 'structured', not {mode!r}")
        if prefix not in ("ce_", "ce-"):
            raise ArgumentError(f"prefix must be 'ce_' or 'ce-', not {prefix!r}")
        self._source = check_name("source", source)
        self._is_binary = mode == "binary"
        self._prefix = prefix

    async def event_name(self, message: Message, topic: str, events: Mapping[str, Any]) -> str:
        """The event's `type`."""
        return str(_read(message)[0].get_type())

    async def decode(self, message: Message, type: Any, topic: str) -> Any:
        """The event's data as a `type`. Raises `Reject` if it is not one."""
        event, payload = _read(message)
        if type is CloudEvent:
            return event
        if isinstance(data := event.get_data(), str | bytes) and type in (Any, data.__class__):
            return data
        return Message(payload).json(type)

    async def encode(self, value: Any, topic: str) -> Message:
        """An event whose data is `value`, and whose `id` is the message's uuid."""
        if isinstance(value, CloudEvent):
            return self._write_whole(value)
        data = Message.of(value)
        attributes = {
            "id": output_uuid(),
            "source": self._source,
            "type": data.metadata.get("name") or type(value).__name__,
            "datacontenttype": "application/json",
        }
        event = CloudEvent(attributes, data.payload if self._is_binary else data.json())
        message = self._write(event)
        message.uuid = event.get_id()
        return as_event(message, value)

    def _write_whole(self, event: CloudEvent) -> Message:
        try:
            message = self._write(event)
            arrived = _read(message)[0].get_data()
        except (Reject, *_INVALID) as error:
            raise ArgumentError(f"the CloudEvent cannot be written: {error}") from None
        if not isinstance(event.get_data(), bytes):  # The SDK reads bytes as their type says.
            check_arrival(event.get_data(), arrived)
        return message

    def _write(self, event: CloudEvent) -> Message:
        record = (kafka.to_binary_event if self._is_binary else kafka.to_structured_event)(event)
        metadata = {
            _PREFIX.sub(self._prefix, name): decode_text(value)
            for name, value in record.headers.items()
        }
        key = decode_text(record.key) if isinstance(record.key, bytes) else record.key
        return Message(record.value, metadata=metadata, key=key)


def _read(message: Message) -> tuple[Any, bytes]:
    """The event, and its data as it was written."""
    headers = {
        _PREFIX.sub("ce_", name).lower(): encode_text(value)
        for name, value in message.metadata.items()
        if _PREFIX.match(name) or name.lower() == "content-type"
    }
    record = kafka.KafkaMessage(headers, message.key or None, message.payload)
    is_structured = headers.get("content-type", b"").lower().startswith(b"application/cloudevents")
    try:
        if "ce_type" in headers and not is_structured:
            return kafka.from_binary_event(record), message.payload or b"null"
        event = kafka.from_structured_event(record)
        if isinstance(data := event.get_data(), bytes):
            return event, data
        return event, bytes(msgspec.json.decode(message.payload, type=_Envelope).data)
    except (*_INVALID, RecursionError, msgspec.DecodeError) as error:
        # The SDK's text may quote the payload.
        reason = ", ".join(getattr(error, "errors", ()))[:200]
    raise Reject(f"the message is not a CloudEvent{reason and f': it needs a valid {reason}'}")
