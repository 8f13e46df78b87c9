"""The rule for values: what is sent arrives equal, or is refused.

A value's fields are compared with what its own class reads back. A class whose annotations show
that JSON holds it exactly needs only a check that its fields have those types.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, timezone
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from headrace import _pydantic

UNKNOWN: Any = object()
"""In place of what arrived, where only the receiver knows the type."""

_EXACT = {str, int, bool, float, NoneType, date, UUID, ...}
_SEQUENCES = (list, tuple, deque)


def members_of(kind: Any) -> tuple[Any, ...]:
    """The types in a union, or else the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _find_fields(kind: type) -> dict[str, Any] | None:
    """A record's fields, with their annotations if those resolve. None for any other class."""
    if (fields := _pydantic.fields_of(kind)) is not None:
        return {name: field.annotation for name, field in fields.items()}
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif hasattr(kind, "__struct_fields__"):
        names = list(kind.__struct_fields__)
    else:
        return None
    try:
        hints = get_type_hints(kind, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    return {name: hints.get(name, Any) for name in names}


fields_of: Callable[[Any], dict[str, Any] | None] = lru_cache(maxsize=1024)(_find_fields)


def parts_if_exact(kind: Any) -> set[Any] | None:
    """The types inside a record, if JSON holds each of its values exactly, but for inf and nan."""
    parts: set[Any] = set()

    def is_exact(part: Any) -> bool:
        origin, inner = get_origin(part), get_args(part)
        if origin in (Union, UnionType):
            return len(inner) == 2 and NoneType in inner and all(map(is_exact, inner))
        if origin in (list, tuple) or (origin is dict and inner[:1] == (str,)):
            parts.add(origin)
            return bool(inner) and all(map(is_exact, inner))
        if origin is not None or not (isinstance(part, type) or part is ...):
            return False
        if part in parts:
            return True
        parts.add(part)
        return part in _EXACT or is_exact_record(part)

    def is_exact_record(part: Any) -> bool:
        if (fields := fields_of(part)) is None or not _only_stores_fields(part):
            return False
        return all(map(is_exact, fields.values()))

    return parts if is_exact_record(kind) else None


def _compares_every_field(kind: Any) -> bool:
    """Whether `==` would notice any change, in this record and in those inside it."""
    for part in _pydantic.parts_of(kind, set(), in_models=True):
        if isinstance(part, type) and fields_of(part):
            code = getattr(part.__eq__, "__code__", None)
            is_written = code is not None and not code.co_filename.startswith("<")
            if is_written and not part.__eq__.__module__.startswith("pydantic."):
                return False
            if dataclasses.is_dataclass(part) and not all(
                field.compare for field in dataclasses.fields(part)
            ):
                return False
    return True


compares_every_field: Callable[[Any], bool] = lru_cache(maxsize=1024)(_compares_every_field)


def changes(sent: Any, arrived: Any = UNKNOWN, path: str = "") -> Iterator[str]:
    """Where and how the values differ. Times are compared as instants, and sequences by item."""
    if (parts := _paired_parts(sent, arrived)) is not None:
        for step, part, other in parts:
            yield from changes(part, other, path + step)
        return
    where = f"`{path.removeprefix('.')}`" if path else "it"
    if isinstance(sent, float) and not math.isfinite(sent):
        if repr(arrived) != repr(float(sent)):
            yield f"{where} is {float(sent)}, which JSON cannot hold"
    elif hasattr(type(sent), "get_secret_value"):
        if arrived != sent:
            yield f"{where} is a secret, which would be hidden: send its get_secret_value()"
    elif arrived is not UNKNOWN and _comparable(arrived) != _comparable(sent):
        kind = type(arrived).__name__
        yield f"{where} would arrive as {'another ' * (type(arrived) is type(sent))}{kind}"


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """The parts of a value that have no parts, with their paths."""
    if (parts := _paired_parts(value, UNKNOWN)) is None:
        yield path.removeprefix("."), value
    for step, part, _ in parts or ():
        yield from leaves(part, path + step)


def _paired_parts(sent: Any, arrived: Any) -> list[tuple[str, Any, Any]] | None:
    """The parts of two values side by side. None if they have none, or differ in shape."""
    is_unknown, kind = arrived is UNKNOWN, type(sent)
    if (fields := fields_of(kind)) is not None:
        if not (is_unknown or _pydantic.origin_of(type(arrived)) is _pydantic.origin_of(kind)):
            return None
        chosen = _pydantic.serialized_by_user(kind)
        parts = [
            # What stands for a type variable is read as the receiver's annotation says.
            (f".{name}", getattr(sent, name, None), getattr(source, name, UNKNOWN))
            for name, annotation in fields.items()
            if name not in chosen
            for source in [UNKNOWN if _is_open(annotation) else arrived]
        ]
        if extra := getattr(sent, "__pydantic_extra__", None):
            parts.append(("", extra, getattr(arrived, "__pydantic_extra__", UNKNOWN)))
        return parts
    if isinstance(sent, Mapping):
        if is_unknown:
            return [(f"[{key!r}]", part, UNKNOWN) for key, part in sent.items()]
        if isinstance(arrived, Mapping):
            others = {_comparable(key): part for key, part in arrived.items()}
            if others.keys() == set(map(_comparable, sent)):
                return [(f"[{k!r}]", part, others[_comparable(k)]) for k, part in sent.items()]
    elif isinstance(sent, (*_SEQUENCES, set, frozenset)) and is_unknown:
        return [(f"[{index}]", part, UNKNOWN) for index, part in enumerate(sent)]
    elif all(isinstance(each, _SEQUENCES) for each in (sent, arrived)) and len(sent) == len(
        arrived
    ):
        return [(f"[{i}]", *pair) for i, pair in enumerate(zip(sent, arrived, strict=True))]
    return None


def _comparable(value: Any) -> object:
    if isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset))  # `==` is false in an hour that repeats.
    if isinstance(value, set | frozenset):
        return frozenset(map(_comparable, value))
    return value if value == value else repr(value)  # as a Decimal's NaN is not


def _is_open(annotation: Any) -> bool:
    parts = (*get_args(annotation), *getattr(annotation, "__parameters__", ()))
    return isinstance(annotation, TypeVar) or any(map(_is_open, parts))


def _only_stores_fields(kind: Any) -> bool:
    if hasattr(kind, "__post_init__") or hasattr(kind, "__attrs_attrs__"):
        return False
    if dataclasses.is_dataclass(kind) and not all(f.init for f in dataclasses.fields(kind)):
        return False
    return _pydantic.fields_of(kind) is None or _pydantic.only_stores_fields(kind)
