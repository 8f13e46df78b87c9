"""JSON for pydantic's types. Only a program that has imported pydantic can hold one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any, NewType, cast, get_args, get_type_hints, is_typeddict

_MODULES = ("pydantic", "annotated_types")


def owns(kind: Any) -> bool:
    """Whether the type, or one inside it, means something that only pydantic knows."""
    return "pydantic" in sys.modules and any(
        _has_validator(part)
        or (part if isinstance(part, type) else type(part)).__module__.startswith(_MODULES)
        for part in _parts_of(kind, set())
    )


def is_of_version_1(kind: Any) -> bool:
    """Whether the type has a `pydantic.v1` model in it, which version 2 accepts and cannot read."""
    return any(type(part).__module__ == "pydantic.v1.main" for part in _parts_of(kind, set()))


def parser_for(kind: Any) -> Callable[[bytes], Any] | None:
    """What decodes JSON as `kind`, or None if pydantic cannot."""
    adapter = _adapter_for(kind)
    return None if adapter is None else adapter.validate_json


def schema_for(kind: Any) -> dict[str, Any] | None:
    """The JSON Schema of `kind`, or None if pydantic cannot read it."""
    # In a list, so that a class is referred to by its name, as msgspec does it.
    if (adapter := _adapter_for(list[kind])) is None:
        return None
    listed = adapter.json_schema()
    return {**listed["items"], "$defs": listed.get("$defs", {})}


def dump(value: object) -> bytes:
    """The value as JSON. Raises `TypeError` or `ValueError` if pydantic cannot write it."""
    # By alias, since that is how the same type reads it back.
    if hasattr(value, "model_dump_json"):
        return bytes(value.model_dump_json(by_alias=True).encode())
    if (adapter := _cached_adapter(type(value))) is None:
        raise TypeError(f"{type(value).__name__} is not a type that JSON can hold")
    return bytes(adapter.dump_json(value, by_alias=True, warnings=False))


def explain(error: Any) -> str:
    """A validation error, without the payload that its own text quotes: that may hold secrets."""
    places = ((each["msg"], ".".join(["$", *map(str, each["loc"])])) for each in error.errors())
    return "; ".join(f"{text} - at `{place}`" for text, place in places)


def _adapter_for(kind: Any) -> Any:
    if (pydantic := sys.modules.get("pydantic")) is None or is_of_version_1(kind):
        return None
    config = None
    if not _has_validator(kind) and any(
        isinstance(part, type) and is_dataclass(part) and not _has_validator(part)
        for part in _parts_of(kind, set())
    ):
        # msgspec writes a plain dataclass's bytes in base64. Only a NewType can be given a config.
        kind = cast(Any, NewType)("Plain", kind)
        config = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
    try:
        return pydantic.TypeAdapter(kind, config=config)
    except pydantic.PydanticUserError:
        return None


_cached_adapter: Callable[[Any], Any] = lru_cache(maxsize=256)(_adapter_for)


def _has_validator(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__")


def _parts_of(kind: Any, seen: set[type]) -> Iterator[Any]:
    yield kind
    inner = list(get_args(kind))
    if isinstance(kind, type) and (is_dataclass(kind) or is_typeddict(kind)) and kind not in seen:
        seen.add(kind)
        with suppress(NameError):
            inner += get_type_hints(kind, include_extras=True).values()
    for part in inner:
        yield from _parts_of(part, seen)
