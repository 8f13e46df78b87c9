"""Reading a record by the schema that it was written with."""

import io
from base64 import b64decode
from collections.abc import Callable
from typing import Any

import msgspec
from confluent_kafka.schema_registry import Schema, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace import HeadraceError, Message, Reject
from headrace.backend import encode_text
from headrace.integrations._generated import class_to_read, complete, is_generated
from headrace.integrations.schema_registry._connection import Connection
from headrace.lowlevel import convert

_ID_HEADER = "__value_schema_id"
# By default the serializers would first ask the registry which strategy to use.
_CONF = {"subject.name.strategy": topic_subject_name_strategy}


class Record:
    """A message in Confluent's framing. `name` and `read` may ask the registry.

    Attributes:
        schema_key: Shared by the records that need the same from the registry.
    """

    def __init__(self, message: Message, topic: str, connection: Connection) -> None:
        # Newer producers move the frame to a header.
        self._data = encode_text(message.metadata.get(_ID_HEADER, "")) + message.payload
        self._context = SerializationContext(topic, MessageField.VALUE)
        self._connection = connection
        try:
            self._id = self._id_for("AVRO")
        except Exception:
            raise Reject("the payload does not begin with a schema's id") from None
        self.schema_key = topic, self._id.id, self._id.guid

    def name(self) -> str | None:
        """The full name of its Avro record or Protobuf message, or its JSON Schema's title."""
        return self._rejecting(self._name)  # type: ignore[no-any-return]

    def read(self, kind: Any) -> Any:
        """Its value, as a `kind`. Raises `Reject`."""
        return self._rejecting(lambda: self._reader(kind))()

    def _reader(self, kind: Any) -> Callable[[], Any]:
        """What makes the value. That runs the user's validators, whose errors are their own."""
        client, format = self._connection.client, self._schema().schema_type
        if kind is not Any and is_generated(kind) != (format == "PROTOBUF"):
            raise Reject(f"a record of format {format} cannot be read as {kind!r}")
        if format == "PROTOBUF":
            kind, client = class_to_read(kind, self._name()), self._connection.descriptors
            value = self._through(kind, lambda: ProtobufDeserializer(kind, _CONF, client))
            return lambda: complete(value)
        if format == "JSON":
            # The class validates. The schema's validator could fetch a `$ref` from anywhere.
            conf = _CONF | {"validate": False}
            text = self._through(
                format, lambda: JSONDeserializer(None, None, client, conf, json_decode=bytes)
            )
            return lambda: Message(text).json(kind)
        record = self._through(format, lambda: AvroDeserializer(client, conf=_CONF))
        return lambda: record if kind is Any else convert(record, kind)

    def _through(self, key: object, make: Callable[[], Any]) -> Any:
        return self._once(key, make)(self._data, self._context)

    def _name(self) -> Any:
        schema = self._schema()
        if schema.schema_type != "PROTOBUF":
            return self._once(schema, lambda: name_of(schema))
        path = self._id_for("PROTOBUF").message_indexes or []
        return self._once((schema, *path), lambda: self._protobuf_name(path))

    def _protobuf_name(self, path: list[int]) -> str:
        schema = self._schema(self._connection.descriptors, "serialized")
        file = FileDescriptorProto.FromString(b64decode(schema.schema_str or ""))
        names, inside = [file.package], file.message_type
        for index in path:
            names.append(inside[index].name)
            inside = inside[index].nested_type
        return ".".join(filter(None, names))

    def _schema(self, client: Any = None, form: str | None = None) -> Schema:
        client = client or self._connection.client
        subject = topic_subject_name_strategy(self._context, None)
        schema: Schema = (
            client.get_schema(self._id.id, subject, form)
            if self._id.guid is None
            else client.get_schema_by_guid(str(self._id.guid), form)
        )
        return schema

    def _id_for(self, format: str) -> SchemaId:
        (found := SchemaId(format)).from_bytes(io.BytesIO(self._data))
        return found

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in (made := self._connection.made):
            made[key] = make()
        return made[key]

    def _rejecting(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except HeadraceError:
            raise
        except Exception as error:  # of any class, and its text may quote the payload
            reason = type(error).__name__
        raise Reject(f"the payload does not fit schema {self._id.guid or self._id.id} ({reason})")


def name_of(schema: Schema) -> str | None:
    """An Avro record's full name, or a JSON Schema's title."""
    if not isinstance(parsed := msgspec.json.decode(schema.schema_str or ""), dict):
        return None
    if schema.schema_type == "JSON":
        return parsed.get("title")
    name, namespace = parsed.get("name"), parsed.get("namespace")
    return f"{namespace}.{name}" if name and namespace and "." not in name else name
