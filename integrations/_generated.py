"""Generated Protobuf classes: which one a payload may be read as."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message as Generated

from headrace import Reject


def is_generated(kind: Any) -> bool:
    """Whether it is a Protobuf message's class."""
    return isinstance(kind, type) and issubclass(kind, Generated)


def class_to_read(kind: Any, name: str) -> Any:
    """`kind`, or for `Any` the class called `name`. Raises `Reject` if `name` is another class's.

    Protobuf reads most payloads as any class without an error, so only the name can tell.
    """
    if kind is not Any and name.rpartition(".")[2] in ("", kind.DESCRIPTOR.name):
        return kind
    try:
        named = descriptor_pool.Default().FindMessageTypeByName(name)
    except (KeyError, TypeError, UnicodeError):
        if kind is Any:
            raise Reject(f"no imported Protobuf class is called {name[:200]!r}") from None
        return kind
    if kind is not Any:
        raise Reject(f"the payload is a {name}, not a {kind.DESCRIPTOR.full_name}")
    return message_factory.GetMessageClass(named)


def complete(value: Any) -> Any:
    """The value. Raises `Reject` if it lacks required fields, which parsing lets pass."""
    if not value.IsInitialized():
        missing = ", ".join(value.FindInitializationErrors())
        raise Reject(f"the payload lacks required fields of {value.DESCRIPTOR.name}: {missing}")
    return value
