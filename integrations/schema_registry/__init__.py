"""Avro, Protobuf and JSON Schema, through a Confluent-compatible schema registry."""

from headrace.lowlevel import needs_extra

with needs_extra("schema-registry"):
    from headrace.integrations.schema_registry._codec import SchemaRegistry

__all__ = ["SchemaRegistry"]
