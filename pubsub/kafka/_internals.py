"""All that headrace uses of aiokafka beyond its documented API. Check it for each new version.

Its clients cannot tell a topic's id, delete a group's offsets, or read a header name that is not
UTF-8, and they say no more than "Unable to bootstrap" when a login or a certificate is refused. So
those requests are sent on its plain connections.
"""

import struct
from typing import Any

from aiokafka import codec
from aiokafka.conn import create_conn
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import (
    Array,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)
from aiokafka.record.util import calc_crc32c

__all__ = ["FetchRequest", "calc_crc32c", "create_conn"]

DECOMPRESS = [bytes, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode]

_CREATING_METADATA = [struct.pack(">hh", 3, version) for version in range(4, 8)]
_TEXT, _NAME, _NODES = String("utf-8"), CompactString("utf-8"), CompactArray(Int32)


def set_fetch_wait(consumer: Any, milliseconds: int) -> None:
    """Change a running consumer's `fetch_max_wait_ms`."""
    consumer._fetcher._fetch_max_wait_ms = milliseconds  # noqa: SLF001


async def refresh_metadata(producer: Any) -> None:
    """Have a producer learn of new partitions now."""
    await producer.client.force_metadata_update()


def creating_no_topic(request: Any) -> Any:
    """Clear the flag that ends a request for metadata, for which aiokafka has no option.

    Otherwise a client's next refresh could have the broker make a deleted topic again.
    """
    return request[:-1] + b"\0" if request[4:8] in _CREATING_METADATA else request


def holds_password(logged: object) -> bool:
    """Whether an argument of one of aiokafka's log lines is the request that logs in."""
    return type(logged).__name__.startswith("SaslAuthenticate")


def _version(key_and_version: tuple[int, int], request: Schema, response: Schema) -> Any:
    names = dict(zip(("API_KEY", "API_VERSION"), key_and_version, strict=True))
    answer = type("Response", (Response,), names | {"SCHEMA": response})
    return type("Request", (RequestStruct,), names | {"SCHEMA": request, "RESPONSE_TYPE": answer})


def _schema(names: str, *types: object) -> Any:
    return Schema(*zip(names.split(), types, strict=True))


# Each `tags` counts tagged fields. This version has none, and aiokafka's ways to say so differ.
_BROKER = _schema("node host port rack tags", Int32, _NAME, Int32, _NAME, Int8)
_PARTITION = _schema(
    "error number leader epoch replicas in_sync offline tags",
    *(Int16, Int32, Int32, Int32, _NODES, _NODES, _NODES, Int8),
)
_TOPIC = _schema(
    "error name id_high id_low internal partitions operations tags",
    *(Int16, _NAME, Int64, Int64, Int8, CompactArray(_PARTITION), Int32, Int8),
)
_WANTED = _schema("id_high id_low name tags", Int64, Int64, _NAME, Int8)
_MetadataV10 = _version(
    (3, 10),
    _schema("header_tags topics three_flags_and_tags", Int8, CompactArray(_WANTED), Int32),
    _schema(
        "header_tags throttle brokers cluster controller topics",
        *(Int8, Int32, CompactArray(_BROKER), _NAME, Int32, CompactArray(_TOPIC)),
    ),
)
_RESULTS = _schema("topic partitions", _TEXT, Array(_schema("number error", Int32, Int16)))
_OffsetDeleteV0 = _version(
    (47, 0),
    _schema("group topics", _TEXT, Array(_schema("topic partitions", _TEXT, Array(Int32)))),
    _schema("error_code throttle topics", Int16, Int32, Array(_RESULTS)),
)


class MetadataRequest(Request[MetadataRequest_v4 | _MetadataV10]):  # type: ignore[misc]
    """Describes the brokers and some topics, none of which it creates."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: Any) -> Any:
        if request_struct_class is _MetadataV10:
            return _MetadataV10(0, [(0, 0, topic, 0) for topic in self._topics], 0)
        return request_struct_class(self._topics, False)


def topic_in(metadata: Any) -> tuple[int, int, list[tuple[int, int, int]]]:
    """The one topic's error code and id, and each partition's number, leader and leader epoch.

    Before Kafka 2.8 the id and the epochs are 0.
    """
    if metadata.API_VERSION == _MetadataV10.API_VERSION:
        [(code, _, _, topic_id, _, partitions, *_)] = metadata.topics
        return code, topic_id, [partition[1:4] for partition in partitions]
    [(code, _, _, partitions)] = metadata.topics
    return code, 0, [(number, leader, 0) for _, number, leader, *_ in partitions]


class OffsetDeleteRequest(Request[_OffsetDeleteV0]):  # type: ignore[misc]
    """Deletes a group's offsets on one topic, and keeps those that it has on others."""

    API_KEY = 47

    def __init__(self, group: str, topic: str, partitions: list[int]) -> None:
        self._fields = (group, [(topic, partitions)])

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(*self._fields)
