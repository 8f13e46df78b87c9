"""JSON for any type that msgspec or pydantic knows, written and read by the one that owns it."""

import codecs
import json
import marshal
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from types import NoneType
from typing import Any, get_origin

import msgspec

from headrace import _pydantic
from headrace._errors import ArgumentError, ArgumentTypeError, HeadraceError, Reject
from headrace._values import (
    UNKNOWN,
    changes,
    compares_every_field,
    fields_of,
    leaves,
    members_of,
    parts_if_exact,
)

Decoder = Callable[[bytes], Any]

_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_UNWRITABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)
_SURROGATE = re.compile(rb"(?i)(?:\\ud[89ab]..\\ud[c-f]..|\\\\)|(\\ud[89a-f]..)")
_REPLACEMENT_CHARACTER = "\ufffd".encode()
_SAFE = {str, int, bool, NoneType}
_AS_BASE_TYPE: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    float: float,
    int: int,
    bytes: bytes,
    Decimal: Decimal,
    datetime: lambda value: value.isoformat(),
    date: date.isoformat,
    time: time.isoformat,
    timedelta: lambda value: timedelta(value.days, value.seconds, value.microseconds),
}


def encode(value: object) -> bytes:
    """The value as JSON. Raises `ArgumentError`, naming the field, if it would not arrive equal."""
    try:
        return _writer_for(type(value))(value)
    except HeadraceError:
        raise
    except _UNWRITABLE as error:
        raise ArgumentTypeError(
            f"cannot encode {type(value).__name__} as JSON: {_first_unwritable(value) or error}"
        ) from None


def decoder_for(kind: Any) -> Decoder:
    """A function that decodes a payload as `kind`, and raises `Reject` if it is not one."""
    try:
        hash(kind)
    except TypeError:
        return _make_decoder(kind)
    return _cached_decoder(kind)


def json_schema(kind: Any) -> dict[str, Any]:
    """The JSON Schema of a payload that is read as `kind`, from the library that reads it."""
    if _pydantic.owns(kind) and (schema := _pydantic.schema_for(kind)) is not None:
        return schema
    try:
        return msgspec.json.schema(kind)
    except TypeError:
        if (schema := _pydantic.schema_for(kind)) is None:
            raise ArgumentTypeError(f"{kind!r} is not a type that JSON can hold") from None
        return schema


def _make_writer(kind: type) -> Callable[[Any], bytes]:
    if (fields := fields_of(kind)) is None:
        return _write_untyped
    dumps: list[Callable[..., bytes]] = _pydantic.dumpers_for(kind) if _pydantic.owns(kind) else []
    if is_msgspecs := not dumps or _pydantic.fields_of(kind) is None:
        dumps.insert(0, _encode)  # For a plain dataclass, pydantic would write base64 as for URLs.
    if (parts := parts_if_exact(kind)) is None or not fields:
        return partial(_write_checked, dumps=dumps)
    # pydantic lets None pass for any type, and replaces half a surrogate pair in a dict's key.
    may_lose_to_null = float in parts or not is_msgspecs
    may_lose_keys = dict in parts and not is_msgspecs
    inner_records = [part for part in parts if isinstance(part, type) and fields_of(part)]
    dump = _flat_dumper(fields) if is_msgspecs else partial(dumps[0], warnings="error")

    def write(value: object) -> bytes:
        try:
            payload = dump(value)
        except _UNWRITABLE:  # as when a field does not hold what its annotation says
            return _write_checked(value, dumps)
        # A field may hold an instance of a subclass, whose own fields would be lost.
        if (
            (may_lose_to_null and b"null" in payload)
            or (may_lose_keys and _REPLACEMENT_CHARACTER in payload)
            or (inner_records and any(map(type.__subclasses__, inner_records)))
        ):
            return _write_checked(value, dumps)
        return payload

    return write


_writer_for: Callable[[Any], Callable[[Any], bytes]] = lru_cache(maxsize=1024)(_make_writer)


def _flat_dumper(fields: dict[str, Any]) -> Callable[[Any], bytes]:
    """msgspec checks no types when it writes. That is quick to do for fields without parts."""
    allowed = [(name, members_of(annotation)) for name, annotation in fields.items()]
    if any(get_origin(kind) or fields_of(kind) for _, kinds in allowed for kind in kinds):
        return partial(_write_checked, dumps=[_encode])

    def dump(value: object) -> bytes:
        for name, kinds in allowed:
            if type(getattr(value, name)) not in kinds:
                raise TypeError(name)
        return _encode(value)

    return dump


def _write_checked(value: object, dumps: list[Callable[..., bytes]]) -> bytes:
    """The first of the ways to write a record that its class reads back equal."""
    errors = []
    for dump in dumps:
        try:
            arrived = _read_back(value, payload := dump(value))
            if not compares_every_field(type(value)) or arrived != value:
                _refuse_changes(value, arrived)
        except _UNWRITABLE as error:
            errors.append(error)
        else:
            return payload
    raise errors[0]


def _read_back(value: object, payload: bytes) -> object:
    kind = getattr(value, "__orig_class__", type(value))
    try:
        return decoder_for(kind)(payload)
    except Reject as error:
        if _pydantic.has_users_serializer(kind):
            return UNKNOWN
        _refuse_changes(value, UNKNOWN)
        raise _refusal(value, f"its own class cannot read it: {error}") from None
    except Exception:  # Only the receiver can read it: with a class, or a context, of its own.
        return UNKNOWN


def _write_untyped(value: Any) -> bytes:
    try:
        marshal.dumps(value)  # The quickest way to learn that it has only built-in types in it.
    except ValueError:
        return _encode(_with_records_written(value, ""))
    payload = _encode(value)
    if b"null" in payload and msgspec.json.decode(payload) != value:
        _refuse_changes(value, UNKNOWN)
    return payload


def _with_records_written(value: Any, path: str) -> object:
    if type(value) in _SAFE:
        return value
    if isinstance(value, Mapping):
        return {key: _with_records_written(v, f"{path}[{key!r}]") for key, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_with_records_written(part, f"{path}[{i}]") for i, part in enumerate(value)]
    if isinstance(value, datetime) and (value.utcoffset() or timedelta()).seconds % 60:
        return value.astimezone(UTC)  # JSON's offsets have no seconds.
    if fields_of(type(value)) is None:
        if change := next(changes(value, UNKNOWN, path), None):
            raise ArgumentError(f"a value would not arrive as it is sent: {change}")
        return value
    try:
        return msgspec.Raw(encode(value))
    except HeadraceError as error:
        raise type(error)(f"at `{path}`, {error}") from None


def _refuse_changes(value: object, arrived: object) -> None:
    if change := next(changes(value, arrived), None):
        raise _refusal(value, change)


def _refusal(value: object, reason: str) -> ArgumentError:
    return ArgumentError(f"{type(value).__name__} would not arrive as it is sent: {reason}")


def _first_unwritable(value: object) -> str | None:
    with suppress(RecursionError):
        for path, leaf in leaves(value):
            try:
                _encode(leaf)
                if isinstance(leaf, bytes) and _pydantic.owns(type(value)):
                    _pydantic.dumpers_for(bytes)[0](leaf)  # It takes bytes for text.
            except _UNWRITABLE as error:
                reason = "half a surrogate pair" if isinstance(error, UnicodeError) else error
                return f"at `{path}`: {reason}" if path else str(reason)
    return None


def _as_known_type(value: object) -> object:
    for base, convert in _AS_BASE_TYPE.items():
        if isinstance(value, base):
            return convert(value)
    if not (dumps := _pydantic.dumpers_for(type(value))):
        raise TypeError(f"{type(value).__name__} is not a type that JSON can hold")
    return msgspec.Raw(dumps[0](value))


_encode = msgspec.json.Encoder(enc_hook=_as_known_type).encode


def _make_decoder(kind: Any) -> Decoder:
    name = kind.__name__ if isinstance(kind, type) else repr(kind)
    parse, may_be_none = _parser_for(kind, name), NoneType in members_of(kind)

    def decode(payload: bytes) -> Any:
        try:
            return parse(payload)
        except _UNREADABLE as error:
            cause = error
        if not payload and may_be_none:  # as a Kafka tombstone is
            return None
        if payload.startswith(codecs.BOM_UTF8) and not payload.startswith(codecs.BOM_UTF8 * 2):
            return decode(payload.removeprefix(codecs.BOM_UTF8))
        if half := next(filter(None, _SURROGATE.findall(payload)), None):
            # A foreign Redis entry has them for bytes that are not UTF-8. Only `json` reads them.
            with suppress(*_UNREADABLE, TypeError):
                if not _pydantic.owns(kind):
                    return msgspec.convert(json.loads(payload), kind, str_keys=True)
            raise Reject(f"the payload has half a surrogate pair, {half.decode()}, in a string")
        raise Reject(f"the payload is not JSON for {name}: {_explain(cause, payload)}")

    return decode


_cached_decoder = lru_cache(maxsize=256)(_make_decoder)


def _parser_for(kind: Any, name: str) -> Decoder:
    if _pydantic.is_of_version_1(kind):
        raise ArgumentTypeError(f"{name} uses pydantic.v1, which is not supported: use version 2")
    is_pydantics = _pydantic.owns(kind)
    if is_pydantics and (parse := _pydantic.parser_for(kind)):
        return parse
    try:
        # A decoder accepts any class, and fails only on the first payload. A schema fails now.
        msgspec.json.schema(kind)
    except (TypeError, NameError) as error:
        reason = str(error).partition(". ")[0]
    else:
        return msgspec.json.Decoder(kind).decode
    if not is_pydantics and (parse := _pydantic.parser_for(kind)):
        return parse
    raise ArgumentTypeError(
        f"JSON cannot be decoded as {name} ({reason}): use a dataclass, a msgspec Struct, "
        "a pydantic model or a built-in type"
    )


def _explain(error: Exception, payload: bytes) -> str:
    text = _pydantic.explain(error) if hasattr(error, "errors") else str(error)
    with suppress(*_UNREADABLE):
        msgspec.json.decode(payload)
        return f"it is valid JSON of another shape: {text}"
    if payload.startswith(b"\0") and len(payload) > 5:
        text = "that looks like a schema registry's header. Take bytes, and decode what follows it"
    return f"it begins with {payload[:5]!r}: {text}" if payload else "it is empty"
