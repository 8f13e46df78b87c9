"""JSON for pydantic's types. Only a program that has imported pydantic can hold one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from functools import lru_cache, partial
from typing import Any, NewType, cast, get_args, get_origin, get_type_hints, is_typeddict

_MODULES = ("pydantic", "annotated_types")


def owns(kind: Any) -> bool:
    """Whether the type, or one inside it, means something that only pydantic knows."""
    return "pydantic" in sys.modules and any(
        _has_validator(part)
        or (part if isinstance(part, type) else type(part)).__module__.startswith(_MODULES)
        for part in parts_of(kind, set())
    )


def is_of_version_1(kind: Any) -> bool:
    """Whether the type has a `pydantic.v1` model in it, which version 2 accepts and cannot read."""
    return any(type(part).__module__ == "pydantic.v1.main" for part in parts_of(kind, set()))


def parser_for(kind: Any) -> Callable[[bytes], Any] | None:
    """What decodes JSON as `kind`, or None if pydantic cannot."""
    adapter = _adapter_for(kind)
    return None if adapter is None else adapter.validator.validate_json


def schema_for(kind: Any) -> dict[str, Any] | None:
    """The JSON Schema of `kind`, or None if pydantic cannot read it."""
    # In a list, so that a class is referred to by its name, as msgspec does it.
    if (adapter := _adapter_for(list[kind])) is None:
        return None
    listed = adapter.json_schema()
    return {**listed["items"], "$defs": listed.get("$defs", {})}


def dumpers_for(kind: type) -> list[Callable[..., bytes]]:
    """The ways to write `kind`, the usual one first. Empty if pydantic cannot."""
    if (adapter := _cached_adapter(kind)) is None:
        return []
    # By alias, since that is how the same type reads it back.
    dump = partial(adapter.serializer.to_json, by_alias=True, warnings=False)
    if _writes_itself(kind):
        return [lambda value: value.model_dump_json(by_alias=True).encode()]
    # Computed fields may be forbidden on input, and a default may be a marker that has no JSON.
    return [dump, partial(dump, round_trip=True), partial(dump, exclude_unset=True)]


def fields_of(kind: Any) -> dict[str, Any] | None:
    """The `FieldInfo` of each field of a model or a pydantic dataclass. None for any other."""
    if not _has_validator(kind):
        return None
    return getattr(kind, "__pydantic_fields__", None) or getattr(kind, "model_fields", {})


def origin_of(kind: Any) -> Any:
    """A generic class without its arguments."""
    generic = getattr(kind, "__pydantic_generic_metadata__", {})
    return generic.get("origin") or get_origin(kind) or kind


def _serialized_by_user(kind: Any) -> frozenset[str]:
    """The fields that are written as the class's author chose, or left out."""
    if (fields := fields_of(kind)) is None:
        return frozenset()
    hooks = kind.__pydantic_decorators__
    named = {name for each in hooks.field_serializers.values() for name in each.info.fields}
    if hooks.model_serializers or "*" in named or _writes_itself(kind):
        return frozenset(fields)
    encoded = _config_of(kind).get("json_encoders") or ()
    return frozenset(named).union(
        name
        for name, field in fields.items()
        for part in (*field.metadata, *_arguments_in(field.annotation))
        if field.exclude
        or getattr(field, "exclude_if", None)
        or type(part).__name__ in ("PlainSerializer", "WrapSerializer")
        or any(part is each for each in encoded)
    )


serialized_by_user: Callable[[Any], frozenset[str]] = lru_cache(maxsize=1024)(_serialized_by_user)


def has_users_serializer(kind: Any) -> bool:
    """Whether `serialized_by_user` has any field of this class, or of one inside it."""
    parts = parts_of(kind, set(), in_models=True)
    return any(serialized_by_user(part) for part in parts if isinstance(part, type))


def only_stores_fields(kind: Any) -> bool:
    """Whether a class has none of pydantic's hooks, so that its fields are read as written."""
    hooks, config = kind.__pydantic_decorators__, _config_of(kind)
    return not (
        any(getattr(hooks, each.name) for each in dataclass_fields(hooks))
        or getattr(kind, "__pydantic_post_init__", None)
        or getattr(kind, "__pydantic_custom_init__", None)
        or config.get("extra") == "allow"
        or config.get("validate_by_alias") is False
        or any(name.startswith("str_") for name in config)
        or serialized_by_user(kind)
        or any(
            field.metadata or field.validation_alias != field.serialization_alias
            for field in (fields_of(kind) or {}).values()
        )
    )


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
        for part in parts_of(kind, set())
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


def _config_of(kind: Any) -> Any:
    return getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})


def _writes_itself(kind: Any) -> bool:
    method = getattr(kind, "model_dump_json", None)
    return method is not None and not method.__module__.startswith("pydantic.")


def _arguments_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from _arguments_in(part)


def parts_of(kind: Any, seen: set[type], *, in_models: bool = False) -> Iterator[Any]:
    """The type and those inside it. It looks into pydantic's models only if `in_models`."""
    yield kind
    inner = list(get_args(kind))
    if isinstance(origin := get_origin(kind) or kind, type) and origin not in seen:
        seen.add(origin)
        if is_dataclass(origin) or is_typeddict(origin):
            with suppress(NameError):
                inner += get_type_hints(origin, include_extras=True).values()
        elif in_models:
            inner += [field.annotation for field in (fields_of(origin) or {}).values()]
    for part in inner:
        yield from parts_of(part, seen, in_models=in_models)
