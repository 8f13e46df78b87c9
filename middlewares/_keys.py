"""What a middleware's `key=` function may return."""

from headrace import ArgumentTypeError

Key = str | bytes | int


def key_bytes(key: object, owner: str) -> bytes:
    """The bytes to hash. Stored digests were made of these, so the encoding cannot change."""
    if isinstance(key, bytes):
        return key
    if isinstance(key, str | int):
        return str(key).encode("utf-8", "surrogatepass")
    raise ArgumentTypeError(
        f"{owner}'s key must be str, bytes, int or None, not {type(key).__name__}"
    )
