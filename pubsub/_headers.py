"""A message's uuid, key and metadata as text headers, as Go's Watermill writes them.

What a broker would refuse, alter or act on travels in one more header, in base64.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from headrace import Message
from headrace.backend import decode_text, encode_text

_UUID = "_watermill_message_uuid"
_KEY = "_headrace_key"
_ESCAPED = "_headrace_escaped_v1"
_RESERVED = frozenset([_UUID, _KEY, _ESCAPED])
_FRAMING = 6  # the most bytes that a broker adds to each header


class Outgoing(NamedTuple):
    """A message as it is sent, with the bytes of its headers and of the whole."""

    payload: bytes
    headers: dict[str, str]
    headers_size: int
    size: int


class _Escaped(msgspec.Struct, omit_defaults=True):
    uuid: bytes = b""
    key: bytes = b""
    metadata: list[tuple[bytes, bytes]] = []


def encode(message: Message, fits: Callable[[str, str], object]) -> Outgoing:
    """`fits(name, value)` says whether the broker would pass that header on untouched."""
    headers, escaped = {}, _Escaped()
    if fits(_UUID, uuid := message.uuid):
        headers[_UUID] = uuid
    else:
        escaped.uuid = encode_text(uuid)
    if message.key and fits(_KEY, message.key):
        headers[_KEY] = message.key
    elif message.key:
        escaped.key = encode_text(message.key)
    for name, value in message.metadata.items():
        if name not in _RESERVED and fits(name, value):
            headers[name] = value
        else:
            escaped.metadata.append((encode_text(name), encode_text(value)))
    if escaped.uuid or escaped.key or escaped.metadata:
        headers[_ESCAPED] = b64encode(msgspec.msgpack.encode(escaped)).decode()
    size = len(encode_text("".join([*headers, *headers.values()]))) + _FRAMING * len(headers)
    return Outgoing(message.payload, headers, size, size + len(message.payload))


def decode(
    payload: bytes, headers: dict[str, str], receipt: object, other_uuid: Callable[[], str | None]
) -> Message:
    """The message, whoever wrote it. `other_uuid` is for one that has none in its headers."""
    uuid, key = headers.pop(_UUID, None), headers.pop(_KEY, None)
    if _ESCAPED in headers:
        with suppress(ValueError, msgspec.DecodeError):  # Then it is a header like any other.
            escaped = msgspec.msgpack.decode(b64decode(headers[_ESCAPED]), type=_Escaped)
            del headers[_ESCAPED]
            uuid, key = decode_text(escaped.uuid) or uuid, decode_text(escaped.key) or key
            headers |= {decode_text(name): decode_text(value) for name, value in escaped.metadata}
    return Message.received(
        payload,
        uuid=uuid or other_uuid() or None,
        metadata=headers,
        key=key or None,
        receipt=receipt,
    )
