"""The codec: which schema a value is written with, and under which subject."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import msgspec
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry import Schema
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace import ArgumentError, ArgumentTypeError, HeadraceError, Message, Reject
from headrace.integrations._generated import is_generated
from headrace.integrations.schema_registry import _avro
from headrace.integrations.schema_registry._connection import Connection
from headrace.integrations.schema_registry._reading import Record, name_of
from headrace.lowlevel import as_event, check_arrival, check_name, describe, json_schema

_SUBJECTS: dict[str, Callable[..., Any]] = {
    "topic": confluent.topic_subject_name_strategy,
    "record": confluent.record_subject_name_strategy,
    "topic_record": confluent.topic_record_subject_name_strategy,
}


class SchemaRegistry:
    """A codec for records in Confluent's framing. It reads Avro, Protobuf and JSON Schema alike.

    A Protobuf class is written as Protobuf, a dict by its subject's latest schema, and any other
    class in `format`.

    A derived Avro schema takes aware datetimes, and decimals of up to nine places. An Avro record
    with no fields is refused. A reply's subject is that of `publish_to`, or else of
    `<topic>.replies`.

    While the registry is down, a handler's result waits to be encoded, with no second call, except
    in a worker process or past a `Timeout`.

    Args:
        url: The registry, with a login if it needs one.
        format: "avro" or "json".
        schemas: By class, a schema as text or a dict, in place of the one that its fields give.
        subjects: "topic" has one subject for a topic, and so one class. "topic_record" has one for
            each class in it, and "record" one for a class in all topics.
        register: If false, schemas must be there already. A class that has no schema of its own
            is then written by its subject's latest.
        config: More settings for confluent-kafka's `SchemaRegistryClient`, as for TLS or OAuth.
    """

    def __init__(
        self,
        url: str,
        *,
        format: Literal["avro", "json"] = "avro",
        schemas: Mapping[type, str | Mapping[str, Any]] | None = None,
        subjects: Literal["topic", "topic_record", "record"] = "topic",
        register: bool = True,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if format not in ("avro", "json"):
            raise ArgumentError(f"format must be 'avro' or 'json', not {format!r}")
        if subjects not in _SUBJECTS:
            raise ArgumentError(f"subjects must be one of {list(_SUBJECTS)}, not {subjects!r}")
        self._settings = check_name("url", url), dict(config or {})
        self._format = format.upper()
        self._schemas = dict(schemas or {})
        self._subjects = subjects
        self._register = bool(register)
        # By process id, since a fork must not share its parent's sockets.
        self._connections = {os.getpid(): Connection(*self._settings)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}}

    async def event_name(
        self, message: Message, topic: str, events: Mapping[str, Any]
    ) -> str | None:
        """The event that has the record's full name, or else whose class has its short name."""
        connection = self._connection()
        record = Record(message, topic, connection)
        name = await connection.run(record.schema_key, record.name)
        if not name or name in events:
            return name
        short = name.rpartition(".")[2]
        return next((event for event, kind in events.items() if kind.__name__ == short), name)

    async def decode(self, message: Message, type: Any, topic: str) -> Any:
        """The record as a `type`. Raises `Reject` if it is not one."""
        connection = self._connection()
        record = Record(message, topic, connection)
        return await connection.run((record.schema_key, "read"), partial(record.read, type))

    async def encode(self, value: Any, topic: str) -> Message:
        """`value` as a record. Raises `ArgumentError` if it would not arrive equal."""
        if value is None:
            return Message()  # a tombstone
        work = partial(self._write, value, check_name("topic", topic))
        return as_event(await self._connection().run((topic, type(value)), work), value)

    def _connection(self) -> Connection:
        if (pid := os.getpid()) not in self._connections:
            self._connections.setdefault(pid, Connection(*self._settings))
        return self._connections[pid]

    def _write(self, value: Any, topic: str) -> Message:
        connection, kind = self._connection(), type(value)
        try:
            if (write := connection.made.get((topic, kind))) is None:
                context = SerializationContext(topic, MessageField.VALUE)
                write = connection.made[topic, kind] = self._writer(kind, context)
            message = Message(_serialized(value, write))
            if not is_generated(kind):
                # Avro drops the fields that a schema lacks, and rounds floats and times.
                check_arrival(value, Record(message, topic, connection).read(kind))
            return message
        except Reject as error:
            reason = str(error)
        except HeadraceError:
            raise
        except Exception as error:
            reason = describe(error)
        raise ArgumentError(f"{kind.__name__} cannot be written to {topic!r}: {reason}")

    def _writer(self, kind: type, context: SerializationContext) -> Callable[[Any], bytes]:
        client, strategy = self._connection().client, _SUBJECTS[self._subjects]
        conf = {"auto.register.schemas": self._register, "subject.name.strategy": strategy}
        if is_generated(kind):
            return partial(ProtobufSerializer(kind, client, conf), ctx=context)
        if kind in self._schemas or (self._register and kind is not dict):
            schema = self._schema_of(kind)
            subject = strategy(context, name_of(schema) or kind.__name__)
        else:
            subject = strategy(context, kind.__name__)
            schema = client.get_latest_version(subject).schema
            conf |= {"auto.register.schemas": False, "use.latest.version": True}
        conf["subject.name.strategy"] = lambda *_: subject
        if schema.schema_type == "AVRO":
            avro = AvroSerializer(client, schema, lambda value, _: _avro.record_of(value), conf)
            return partial(avro, ctx=context)
        if schema.schema_type == "JSON":
            json = JSONSerializer(schema, client, _as_json, conf, json_encode=msgspec.json.encode)
            return partial(json, ctx=context)
        raise ArgumentTypeError(f"subject {subject!r} takes Protobuf, not {kind.__name__}")

    def _schema_of(self, kind: type) -> Schema:
        if (schema := self._schemas.get(kind)) is None:
            schema = _avro.schema_of(kind) if self._format == "AVRO" else _json_schema_of(kind)
        elif isinstance(schema, str):
            return Schema(schema, self._format)
        return Schema(msgspec.json.encode(schema).decode(), self._format)


def _serialized(value: object, write: Callable[[Any], bytes]) -> bytes:
    try:
        return write(value)
    except HeadraceError:
        raise
    except Exception as error:  # Its text quotes the value, which no log may have.
        field = re.search(r"on field (\w+)$", str(error))
        place = field[1] if field else getattr(error.__context__, "json_path", None)
        part = f"`{place}`" if place else "it"
        reason = f"{part} does not fit the schema ({type(error).__name__})"
    raise Reject(reason)


def _as_json(value: object, _context: object) -> Any:
    return Message.of(value).json()


def _json_schema_of(kind: type) -> dict[str, Any]:
    """With the class at the top, where readers look for its title."""
    schema = json_schema(kind)
    if reference := schema.pop("$ref", None):
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    return schema
