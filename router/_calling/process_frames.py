"""What crosses between a router and its worker processes."""

import pickle
import struct
from contextlib import suppress
from typing import Any

from headrace._errors import HeadraceError, describe
from headrace._message import Message

HEADER = struct.Struct("!Q")


def frame(*parts: object) -> bytes:
    """A tuple, pickled, behind its length."""
    body = pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def pack_message(m: Message) -> tuple[Any, ...]:
    """A message's own data, without its ties to this process."""
    return m.payload, m._uuid, m.metadata, m.key, m.to, m.attempt, m.deliveries, m.published_at


def unpack_message(m: Message, packed: tuple[Any, ...]) -> Message:
    """Fill a blank message with what `pack_message` gave."""
    m.payload, m._uuid, m.metadata, m.key, m.to, m.attempt, m.deliveries, m.published_at = packed
    return m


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
