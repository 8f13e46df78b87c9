"""Text as version 1 of the tables stored it: with each lone surrogate as three bytes."""

import json
from collections.abc import Sequence
from hashlib import sha256


def text_of(stored: bytes) -> str:
    """A name, uuid or key that version 1 wrote."""
    return stored.decode("utf-8", "surrogatepass")


def metadata_of(stored: bytes) -> dict[str, str]:
    """Metadata that version 1 wrote."""
    return dict(json.loads(text_of(stored or b"{}")))


def for_digest(text: str) -> bytes:
    """What is hashed for a key or a uuid, so that the digests of version 1 are still found."""
    return text.encode("utf-8", "surrogatepass")


def inbox_digest(marking: Sequence[str]) -> bytes:
    """The inbox's key for a group, a topic and a uuid, as in version 1."""
    return sha256(json.dumps(marking).encode()).digest()[:16]
