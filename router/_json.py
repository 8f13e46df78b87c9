"""JSON for any type that msgspec or pydantic knows.

A type is read by the library that owns it. msgspec writes all that it can, and keeps doing so for a
dataclass that pydantic owns, unless only pydantic's own JSON would arrive equal.
"""

import codecs
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from headrace import _pydantic
from headrace._errors import ArgumentTypeError, HeadraceError, Reject
from headrace._log import Log

Decoder = Callable[[bytes], Any]

_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_UNWRITABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)
_HIDDEN = b"**********"  # how pydantic writes a secret
_MOST_SHAPES = 100
_SAMPLE = 100


def encode(value: object) -> bytes:
    """The value as JSON. The first time that a type loses part of a value, that is logged."""
    return _writer_for(type(value)).write(value)


def encode_quietly(value: object) -> bytes:
    """As `encode`, for a caller that checks the result itself."""
    return _writer_for(type(value)).dump(value)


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


def members_of(kind: Any) -> tuple[Any, ...]:
    """The types in a union, or else the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


class _Writer:
    """Writes the values of one type."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._is_pydantics = _pydantic.owns(kind)
        self._is_container = kind in (list, tuple, dict)
        self._checked_shapes: set[tuple[int, bool]] | None = set()  # None after the warning
        self._suspects = 0

    def write(self, value: object) -> bytes:
        payload = self.dump(value)
        # What is lost is written as null or as asterisks. So each count of those is checked. As
        # a None looks the same, so are the first values, and a sample of the rest.
        if (checked := self._checked_shapes) is not None and (
            self._is_pydantics or b"null" in payload or _HIDDEN in payload
        ):
            shape = payload.count(b"null"), _HIDDEN in payload
            self._suspects += 1
            if is_new := shape not in checked and len(checked) < _MOST_SHAPES:
                checked.add(shape)
            if is_new or self._suspects < _SAMPLE or self._suspects % _SAMPLE == 0:
                self._check(value, payload)
        return payload

    def dump(self, value: Any) -> bytes:
        try:
            if self._is_container and value:
                first = next(iter(value.values())) if self._kind is dict else value[0]
                if is_dataclass(first) and _writer_for(type(first))._is_pydantics:
                    return _encode(_each_as_json(value))
            elif self._is_pydantics and is_dataclass(value):
                return self._dump_dataclass(value)
            return _encode(value)
        except _UNWRITABLE as error:
            name = self._kind.__name__
            raise ArgumentTypeError(f"cannot encode {name} as JSON: {error}") from None

    def _dump_dataclass(self, value: object) -> bytes:
        try:
            payload = _encode(value)
        except _UNWRITABLE:
            return _pydantic.dump(value)
        with suppress(Exception):  # It runs users' validators, and must not fail the publish.
            if self._read(payload) != value and self._read(other := _pydantic.dump(value)) == value:
                return other
        return payload

    def _read(self, payload: bytes) -> object:
        try:
            return decoder_for(self._kind)(payload)
        except HeadraceError:
            return None

    def _check(self, value: object, payload: bytes) -> None:
        with suppress(Exception):  # It runs users' validators, and must not fail the publish.
            if self._read(payload) == value if self._is_pydantics else _is_whole(value):
                return
            self._checked_shapes = None
            Log().warning(
                "a value will not arrive as it was sent",
                type=self._kind.__qualname__,
                hint="JSON has no inf or nan, and pydantic hides secrets and adds computed fields",
            )


_writer_for: Callable[[Any], _Writer] = lru_cache(maxsize=1024)(_Writer)
_encode = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(_pydantic.dump(value))).encode


def _each_as_json(values: Any) -> object:
    if isinstance(values, dict):
        return {name: msgspec.Raw(encode(value)) for name, value in values.items()}
    return [msgspec.Raw(encode(value)) for value in values]


def _is_whole(value: object) -> bool:
    """Whether msgspec's part of a value has no inf or nan. Pydantic's parts warn for themselves."""
    plain = msgspec.to_builtins(
        value, str_keys=True, enc_hook=lambda part: part is value or bool(encode(part))
    )
    try:
        json.dumps(plain, allow_nan=False)
    except ValueError:
        return False
    return True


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
        if b"\\udc" in payload and not _pydantic.owns(kind):
            # Bytes that are not UTF-8, as a foreign Redis entry has them. msgspec refuses those.
            with suppress(*_UNREADABLE, TypeError):
                return msgspec.convert(json.loads(payload), kind, str_keys=True)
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
