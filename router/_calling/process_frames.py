"""What crosses between a router and its worker processes."""

import pickle
import struct
from contextlib import suppress
from typing import Any

from headrace._errors import HeadraceError, describe
from headrace._message import Message

HEADER = struct.Struct("!Q")

_FIELDS = (
    *("payload", "_uuid", "metadata", "key", "to", "delay", "deliver_at", "timer"),
    *("attempt", "deliveries", "published_at"),
)


def frame(*parts: object) -> bytes:
    """A tuple, pickled, behind its length."""
    body = pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def pack_message(message: Message) -> tuple[Any, ...]:
    """A message's own data, without its ties to this process."""
    return tuple([getattr(message, name) for name in _FIELDS])


def unpack_message(message: Message, packed: tuple[Any, ...]) -> Message:
    """Fill a blank message with what `pack_message` gave."""
    for name, value in zip(_FIELDS, packed, strict=True):
        setattr(message, name, value)
    return message


def pack_error(error: Exception) -> tuple[bytes | None, str]:
    """The error, if it can be pickled, and its description in case it cannot be read back."""
    try:
        return pickle.dumps(error), describe(error)
    except Exception:
        return None, describe(error)


def unpack_error(packed: tuple[bytes | None, str]) -> Exception:
    """The error itself, or else one that describes it."""
    pickled, description = packed
    with suppress(Exception):
        if pickled is not None and isinstance(error := pickle.loads(pickled), Exception):
            return error
    return HeadraceError(description)
