"""Kafka's error codes, and the one request that aiokafka lacks."""

from enum import IntEnum
from typing import Any

from aiokafka.errors import UnknownError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Array, Int16, Int32, Schema, String

from headrace import BrokerError


class Code(IntEnum):
    """The error codes that call for a particular response."""

    OFFSET_OUT_OF_RANGE = 1
    UNKNOWN_TOPIC_OR_PARTITION = 3
    LEADER_NOT_AVAILABLE = 5
    MESSAGE_TOO_LARGE = 10
    OFFSET_METADATA_TOO_LARGE = 12
    RECORD_LIST_TOO_LARGE = 18
    ILLEGAL_GENERATION = 22
    INCONSISTENT_GROUP_PROTOCOL = 23
    UNKNOWN_MEMBER_ID = 25
    INVALID_SESSION_TIMEOUT = 26
    REBALANCE_IN_PROGRESS = 27
    TOPIC_AUTHORIZATION_FAILED = 29
    GROUP_AUTHORIZATION_FAILED = 30
    TOPIC_ALREADY_EXISTS = 36
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    DUPLICATE_SEQUENCE_NUMBER = 46
    UNKNOWN_PRODUCER_ID = 59
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FENCED_LEADER_EPOCH = 74
    UNKNOWN_LEADER_EPOCH = 75
    OFFSET_NOT_AVAILABLE = 78
    MEMBER_ID_REQUIRED = 79
    GROUP_SUBSCRIBED_TO_TOPIC = 86
    INVALID_RECORD = 87


_NAMES = {code.value: code.name for code in Code}
_ADVICE: dict[int, str] = {
    Code.INVALID_SESSION_TIMEOUT: "set session_timeout between the broker's "
    "group.min.session.timeout.ms and group.max.session.timeout.ms",
    Code.INCONSISTENT_GROUP_PROTOCOL: "the group's other members must allow the range assignor",
    Code.MESSAGE_TOO_LARGE: "a record is over the topic's max.message.bytes",
    Code.INVALID_RECORD: "note that a compacted topic takes no record without a key",
    Code.NON_EMPTY_GROUP: "stop its members first",
    Code.GROUP_SUBSCRIBED_TO_TOPIC: "stop its members first",
}
_TRANSIENT = (Code.FENCED_LEADER_EPOCH, Code.UNKNOWN_LEADER_EPOCH, Code.OFFSET_NOT_AVAILABLE)
_PERMANENT = (
    Code.INVALID_SESSION_TIMEOUT,
    Code.INCONSISTENT_GROUP_PROTOCOL,
    Code.TOPIC_AUTHORIZATION_FAILED,
    Code.GROUP_AUTHORIZATION_FAILED,
)


class RefusedError(BrokerError):
    """Kafka answered with an error code.

    Attributes:
        transient: Whether it passes by itself, as when a leader or a coordinator is moving.
    """

    def __init__(self, code: int, action: str, detail: str | None = None) -> None:
        kind = for_code(code)
        name = _NAMES.get(code) or (f"error {code}" if kind is UnknownError else kind.message)
        reason = ": ".join(filter(None, [name, detail or _ADVICE.get(code)]))
        super().__init__(f"Kafka refused to {action}: {reason}", permanent=code in _PERMANENT)
        self.code = code
        self.transient: bool = kind.retriable or code in _TRANSIENT


def require(code: int, action: str) -> None:
    """Raise `RefusedError` unless `code` means success."""
    if code:
        raise RefusedError(code, action)


def is_transient(error: BrokerError) -> bool:
    """Whether a healthy cluster gives such an error now and then."""
    return isinstance(error, RefusedError) and error.transient


class _OffsetDeleteResponse(Response):  # type: ignore[misc]
    API_KEY = 47
    API_VERSION = 0
    SCHEMA = Schema(
        ("error_code", Int16),
        ("throttle_time_ms", Int32),
        (
            "topics",
            Array(
                ("topic", String("utf-8")),
                ("partitions", Array(("partition", Int32), ("error_code", Int16))),
            ),
        ),
    )


class _OffsetDeleteStruct(RequestStruct):  # type: ignore[misc]
    API_KEY = 47
    API_VERSION = 0
    RESPONSE_TYPE = _OffsetDeleteResponse
    SCHEMA = Schema(
        ("group", String("utf-8")),
        ("topics", Array(("topic", String("utf-8")), ("partitions", Array(Int32)))),
    )


class OffsetDeleteRequest(Request[_OffsetDeleteStruct]):  # type: ignore[misc]
    """Deletes a group's offsets on one topic, and keeps those that it has on others."""

    API_KEY = 47

    def __init__(self, group: str, topic: str, partitions: list[int]) -> None:
        self._fields = (group, [(topic, partitions)])

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(*self._fields)
