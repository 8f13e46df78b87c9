"""Uuids as text. `str(uuid.uuid4())` alone would take half of a message's time budget."""

import os
from hashlib import blake2b

_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def random_uuid() -> str:
    """A version 4 uuid."""
    return _format(os.urandom(16).hex(), "4")


def derived_uuid(source: str) -> str:
    """A version 8 uuid that depends on `source` alone.

    Stored messages are deduplicated by it, so the result must never change between releases.
    """
    digest = blake2b(source.encode("utf-8", "surrogatepass"), digest_size=16)
    return _format(digest.hexdigest(), "8")


def _format(h: str, version: str) -> str:
    return f"{h[:8]}-{h[8:12]}-{version}{h[13:16]}-{_VARIANT[h[16]]}{h[17:20]}-{h[20:]}"
