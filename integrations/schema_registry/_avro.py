"""Classes as Avro: the schema that their annotations give, and their instances as records."""

import re
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec
from msgspec import inspect

from headrace import ArgumentTypeError

_SCALARS: dict[type, object] = {
    inspect.NoneType: "null",
    inspect.BoolType: "boolean",
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.StrType: "string",
    inspect.BytesType: "bytes",
    inspect.UUIDType: {"type": "string", "logicalType": "uuid"},
    inspect.DateType: {"type": "int", "logicalType": "date"},
    inspect.TimeType: {"type": "long", "logicalType": "time-micros"},
    inspect.DateTimeType: {"type": "long", "logicalType": "timestamp-micros"},
    inspect.DecimalType: {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 9},
}
_RECORDS = (inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
_NATIVE = (bytes, datetime, date, time, Decimal)
# The defaults that are written as they are, by the Avro type that they need.
_DEFAULTS = {bool: "boolean", int: "long", float: "double", str: "string", type(None): "null"}


def record_of(value: object) -> Any:
    """The value as what fastavro writes."""
    return _with_lists(msgspec.to_builtins(value, builtin_types=_NATIVE, enc_hook=_dump_model))


def schema_of(kind: type) -> Any:
    """Raises `ArgumentTypeError` if an annotation has no counterpart in Avro."""
    try:
        schema = _schema_of(inspect.type_info(kind), {})
    except (TypeError, NameError) as error:
        raise ArgumentTypeError(
            f"no Avro schema follows from {kind.__name__} ({error}): give one in schemas="
        ) from None
    return {"type": schema} if isinstance(schema, str) else schema


def _schema_of(info: inspect.Type, named: dict[str, type]) -> Any:
    match info:
        case inspect.Metadata():
            return _schema_of(info.type, named)
        case inspect.UnionType():
            return [_schema_of(member, named) for member in info.types]
        case inspect.CollectionType():
            return {"type": "array", "items": _schema_of(info.item_type, named)}
        case inspect.DictType(key_type=inspect.StrType()):
            return {"type": "map", "values": _schema_of(info.value_type, named)}
        case inspect.EnumType():
            return _schema_of(inspect.type_info(type(next(iter(info.cls)).value)), named)
        case inspect.LiteralType():
            return _schema_of(inspect.type_info(type(info.values[0])), named)
        case inspect.CustomType() if hasattr(info.cls, "model_fields"):
            return _record(info.cls, _model_fields(info.cls), named)
        case inspect.CustomType() if info.cls.__name__ == "AwareDatetime":  # pydantic's
            return _SCALARS[inspect.DateTimeType]
    if isinstance(info, _RECORDS):
        fields = list(info.fields)
        if isinstance(info, inspect.StructType) and (tag := info.tag_field):
            fields.append(inspect.Field(tag, tag, inspect.type_info(type(info.tag))))
        return _record(info.cls, fields, named)
    if type(info) not in _SCALARS:
        name = getattr(info, "cls", type(info)).__name__.removesuffix("Type")
        raise TypeError(f"Avro has no {name}")
    return _SCALARS[type(info)]


def _record(kind: type, fields: list[inspect.Field], named: dict[str, type]) -> Any:
    if (name := re.sub(r"\W", "_", kind.__name__, flags=re.ASCII)) in named:
        if named[name] is not kind:
            raise TypeError(f"two classes are called {name}")
        return name
    named[name] = kind
    return {"type": "record", "name": name, "fields": [_field(each, named) for each in fields]}


def _field(field: inspect.Field, named: dict[str, type]) -> dict[str, Any]:
    """With its default, without which the registry would refuse a field that is added later."""
    schema, default = _schema_of(field.type, named), field.default
    default = default.value if isinstance(default, Enum) else default
    needs = _DEFAULTS.get(type(default))
    if needs == "long" and schema == "double":
        needs = "double"
    if field.default_factory in (list, set, dict) or default in ((), [], {}):
        is_map = dict in (field.default_factory, type(default))
        needs, default = ("map", {}) if is_map else ("array", [])
    for branch in schema if isinstance(schema, list) else [schema]:
        if needs == (branch["type"] if isinstance(branch, dict) else branch):
            if isinstance(schema, list):  # A union's default is of its first type.
                schema = [branch, *(other for other in schema if other is not branch)]
            return {"name": field.encode_name, "type": schema, "default": default}
    return {"name": field.encode_name, "type": schema}


def _model_fields(model: Any) -> list[inspect.Field]:
    return [
        inspect.Field(
            name,
            field.serialization_alias or name,
            inspect.type_info(field.annotation),
            default=field.default,
            default_factory=field.default_factory,
        )
        for name, field in model.model_fields.items()
    ]


def _dump_model(value: Any) -> object:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"Avro cannot hold a {type(value).__name__}")
    return value.model_dump(by_alias=True)


def _with_lists(value: Any) -> Any:
    """fastavro would take a tuple for a union's branch and its value."""
    if isinstance(value, dict):
        return {key: _with_lists(part) for key, part in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, list | tuple) else value
