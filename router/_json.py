"""JSON for any type that msgspec or pydantic knows."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_args

import msgspec

from headrace._errors import ArgumentTypeError, Reject

Decoder = Callable[[bytes], Any]


def _encode_pydantic(value: Any) -> msgspec.Raw:
    if not hasattr(value, "model_dump_json"):
        raise TypeError(f"{type(value).__name__} is not a type that JSON can hold")
    # By alias, since that is how the same model reads it back.
    return msgspec.Raw(value.model_dump_json(by_alias=True))


_encode = msgspec.json.Encoder(enc_hook=_encode_pydantic).encode


def encode(value: object) -> bytes:
    """The value as JSON."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise ArgumentTypeError(f"cannot encode {type(value).__name__} as JSON: {error}") from None


def decoder_for(kind: Any) -> Decoder:
    """A function that decodes a payload as `kind`, and raises `Reject` if it is not one."""
    try:
        hash(kind)
    except TypeError:
        return _make_decoder(kind)
    return _cached_decoder(kind)


def _make_decoder(kind: Any) -> Decoder:
    name = kind.__name__ if isinstance(kind, type) else repr(kind)
    parse = _parser_for(kind, name)

    def decode(payload: bytes) -> Any:
        try:
            return parse(payload)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Reject(f"the payload is not JSON for {name}: {_explain(error)}") from None

    return decode


_cached_decoder = lru_cache(maxsize=256)(_make_decoder)


def _parser_for(kind: Any, name: str) -> Decoder:
    try:
        if not _mentions_pydantic(kind):
            # A decoder accepts any class, and fails only on the first payload. A schema fails now.
            msgspec.json.schema(kind)
            return msgspec.json.Decoder(kind).decode
    except (TypeError, NameError) as error:
        reason = str(error).partition(". ")[0]
    else:
        reason = "pydantic cannot validate it"
    # Only a program that has imported pydantic can hold one of its types.
    if (pydantic := sys.modules.get("pydantic")) is not None:
        try:
            parse: Decoder = pydantic.TypeAdapter(kind).validate_json
        except pydantic.PydanticUserError:
            pass
        else:
            return parse
    raise ArgumentTypeError(
        f"JSON cannot be decoded as {name} ({reason}): use a dataclass, a msgspec Struct, "
        "a pydantic model or a built-in type"
    )


def _mentions_pydantic(kind: Any) -> bool:
    return (
        hasattr(kind, "__pydantic_validator__")
        or type(kind).__module__.startswith(("pydantic", "annotated_types"))
        or any(map(_mentions_pydantic, get_args(kind)))
    )


def _explain(error: Exception) -> str:
    if (errors := getattr(error, "errors", None)) is None:
        return str(error)
    # Pydantic's own text quotes the payload, which may hold secrets.
    return "; ".join(f"{e['msg']} - at `{'.'.join(['$', *map(str, e['loc'])])}`" for e in errors())
