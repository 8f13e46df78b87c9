"""The message: what is published, and one attempt at handling it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol, TypeVar, cast, overload

from headrace import _json
from headrace._call import carried_metadata, running_message
from headrace._checks import check_callable, check_duration, check_name, check_text
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._events import NAME, event_of
from headrace._loops import fork_safe_lock
from headrace._text import encode_text
from headrace._uuids import random_uuid

T = TypeVar("T")

REQUEUED_FOR = "_headrace_requeued_for"
"""In metadata: the one group that is to handle the message. Every other acks it unseen."""

IS_TEXT = "_headrace_text"
"""In metadata: the payload is the text or bytes that a function returned, and not JSON."""

_LONGEST_DELAY = timedelta(days=36_500)

_verdict_lock = fork_safe_lock()
_allocate = object.__new__


class Delivery(Protocol):
    """A fetched message's stay in this process, over all its attempts.

    Attributes:
        fetched: The message as the backend gave it. Copy it before changing it.
        retries: How many calls middleware has repeated in place. Add to it to be in the metrics.
        poisoned: Set it when the message is acked only because it was moved to a poison topic.
        failures: How many attempts have failed.
        hopeless: Whether the last of them showed that no retry can help.
        last_error: Why the last attempt failed. Set it with `poisoned`.
        returned: Whether the function has returned in this attempt, and was not skipped.
        failure: Set it to a word for why, when a call returns although its work failed for good.
        outlook: Set it to what the log should say of the next attempts, if this one fails.
        stays: Set it in an attempt to spend the wait after it here, and not with the backend.
        includes: Set it to how many of `behind()` a call has handled too. They are acked when this
            message is, with no call of their own.
    """

    fetched: Message
    retries: int
    failures: int
    hopeless: bool
    poisoned: bool
    last_error: Exception | None
    returned: bool
    failure: str
    outlook: str | None
    stays: bool
    includes: int

    def behind(self) -> list[Message]:
        """The fetched messages of its key that wait only for it and for each other, in order."""


class _Holder(Delivery, Protocol):
    """A delivery, with the ways in which its messages reach the engine."""

    is_skipped: bool

    def decided(self, message: Message) -> None: ...

    def withdraw(self, unless_started: bool, cancel: bool) -> bool: ...


class Message:
    """A payload, with a uuid, text metadata and an optional ordering key.

    Attributes:
        payload: The body. Text is stored as UTF-8.
        key: Messages that share a key are handled one at a time, in order.
        to: Sends a returned message to another topic than `publish_to`. It is not stored.
        delay: Seconds from its publish until it joins its topic. A delivered message has none.
        deliver_at: In place of `delay`, when it joins its topic, by the broker's clock.
        timer: Names a delayed message, so that it replaces the one that waits under that name.
        attempt: 1 plus the failures so far. A restart forgets those that were not stored.
        last_error: Why the previous attempt failed, a failed publish included.
        deliveries: The broker's count, if it keeps one. A crash raises it; a clean stop does not.
        published_at: Epoch seconds, from the broker.
        receipt: The backend's own note of where the message came from.
    """

    __slots__ = (
        "payload",
        "key",
        "to",
        "delay",
        "deliver_at",
        "timer",
        "attempt",
        "last_error",
        "deliveries",
        "published_at",
        "receipt",
        "_uuid",
        "_metadata",
        "_acked",
        "_retry_in",
        "_callbacks",
        "_delivery",
        "_withdrawn",
        "_marks",
        "_random_uuid",
        "_carried",
        "_step_names",
    )

    def __init__(
        self,
        payload: bytes | str = b"",
        *,
        uuid: str | None = None,
        metadata: Mapping[str, str] | None = None,
        key: str | None = None,
        to: str | None = None,
        delay: float | timedelta | None = None,
        deliver_at: datetime | None = None,
        timer: str | None = None,
    ) -> None:
        self.payload: bytes = payload if type(payload) is bytes else as_bytes(payload)
        self.key: str | None = None if key is None else _checked_key(key)
        self.to: str | None = None if to is None else check_name("to", to)
        self.delay: float | None = None if delay is None else _checked_delay(delay, deliver_at)
        self.deliver_at: datetime | None = None if deliver_at is None else _checked_time(deliver_at)
        self.timer: str | None = None if timer is None else check_name("timer", timer)
        self.attempt: int = 1
        self.last_error: Exception | None = None
        self.deliveries: int | None = None
        self.published_at: float | None = None
        self.receipt: Any = None
        self._uuid = None if uuid is None else check_name("uuid", uuid)
        self._metadata = None if metadata is None else dict(_checked(metadata))
        self._acked: bool | None = None
        self._retry_in: float | None = None
        self._callbacks: list[Callable[[bool], Awaitable[object] | None]] | None = None
        self._delivery: _Holder | None = None
        self._withdrawn = False
        self._marks = 0
        self._random_uuid: str | None = None
        self._carried: dict[str, str]  # set by `_carry`
        self._step_names: tuple[str, ...]  # set by each call

    @classmethod
    def of(
        cls,
        value: object,
        *,
        uuid: str | None = None,
        metadata: Mapping[str, str] | None = None,
        key: str | None = None,
        to: str | None = None,
        delay: float | timedelta | None = None,
        deliver_at: datetime | None = None,
        timer: str | None = None,
    ) -> Message:
        """A message whose payload is `value` as JSON. An event also gives its name and its key."""
        if metadata and IS_TEXT in metadata:  # It was copied from an input.
            metadata = {name: text for name, text in metadata.items() if name != IS_TEXT}
        if (event := event_of(type(value))) is not None:
            metadata = {**_checked(metadata or {}), NAME: event.name}
            key = event.key_of(value) if key is None else key
        return cls(
            _json.encode(value),
            uuid=uuid,
            metadata=metadata,
            key=key,
            to=to,
            delay=delay,
            deliver_at=deliver_at,
            timer=timer,
        )

    @staticmethod
    def received(
        payload: bytes,
        *,
        uuid: str | None = None,
        metadata: dict[str, str] | None = None,
        key: str | None = None,
        receipt: Any = None,
        published_at: float | None = None,
        deliveries: int | None = None,
    ) -> Message:
        """For backends: a message as it was fetched. Nothing is checked or copied."""
        # This runs for each message, and takes half as long without `__init__`.
        message = _allocate(Message)
        message.payload = payload
        message._metadata = metadata or None
        message.key = key
        message.attempt = 1
        message.deliveries = deliveries
        message.published_at = published_at
        message.receipt = receipt
        message._uuid = uuid
        message.to = message.last_error = message._acked = message._retry_in = None
        message._callbacks = message._delivery = message.delay = message.deliver_at = None
        message.timer = message._random_uuid = None
        message._withdrawn = False
        message._marks = 0
        return message

    @property
    def uuid(self) -> str:
        """The message's identity. If none was given it is random, unless a handler returns it.

        The copy that is then published has a uuid which a repeated call repeats.
        """
        if self._uuid is not None:
            return self._uuid
        if self._random_uuid is None:
            self._random_uuid = random_uuid()
        return self._random_uuid

    @uuid.setter
    def uuid(self, uuid: str) -> None:
        self._uuid = check_name("uuid", uuid)

    @property
    def metadata(self) -> dict[str, str]:
        """Headers, as text."""
        # Made on demand: even an empty dict brings the next garbage collection nearer.
        if self._metadata is None:
            self._metadata = {}
        return self._metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, str]) -> None:
        self._metadata = metadata

    @property
    def acked(self) -> bool | None:
        """True once this attempt is acked, False once it is nacked, and None before that."""
        return self._acked

    @property
    def withdrawn(self) -> bool:
        """Whether the message has passed to another consumer, as it can during any wait."""
        return (self if self._delivery is None else self._delivery.fetched)._withdrawn

    @overload
    def json(self, type: type[T]) -> T: ...
    @overload
    def json(self, type: Any = ...) -> Any: ...
    def json(self, type: Any = Any) -> Any:
        """The payload, decoded as `type`. Raises `Reject` if it is not one."""
        return _json.decoder_for(type)(self.payload)

    def copy(self) -> Message:
        """An unsettled twin: the same uuid, payload, key, `to` and delay, and its own metadata."""
        twin = self._copy_as(self._uuid)
        if self._uuid is None:
            twin._random_uuid = self.uuid
        return twin

    def ack(self) -> bool:
        """Mark the message as handled. Returns False if it was nacked first. Thread-safe."""
        return self._decide(True, None)

    def nack(self, delay: float | timedelta | None = None) -> bool:
        """Ask for the message again, after `delay` seconds or else the usual back-off.

        Returns False if it was acked first. Thread-safe.
        """
        if delay is not None:
            delay = check_duration("delay", delay, allow_zero=True)
        return self._decide(False, delay)

    def on_settled(self, callback: Callable[[bool], Awaitable[object] | None]) -> None:
        """Await `callback(acked)` after this attempt's outputs are published, before the commit.

        If that publish fails and is repeated without another call, a callback that the function
        itself registered hears only False.
        """
        check_callable("callback", callback)
        self._callbacks = [*(self._callbacks or ()), callback]

    def withdraw(self, *, unless_started: bool = False, cancel: bool = False) -> bool:
        """For backends: the message is now someone else's, so do not start, retry or commit it.

        With `unless_started`, a message whose call is running, or that is acked and about to be
        committed, is left alone. With `cancel`, a running call is cancelled, unless it has acked.
        Returns whether the message is withdrawn.
        """
        if self._delivery is not None:
            return self._delivery.withdraw(unless_started, cancel)
        self._withdrawn = True
        return True

    def __repr__(self) -> str:
        uuid = self._uuid or self._random_uuid
        return f"<Message uuid={uuid!r} key={self.key!r}, {len(self.payload)} bytes>"

    def _copy_as(self, uuid: str | None) -> Message:
        metadata = dict(self._metadata) if self._metadata else None
        twin = self.received(self.payload, uuid=uuid, metadata=metadata, key=self.key)
        twin.to, twin.delay, twin.deliver_at = self.to, self.delay, self.deliver_at
        twin.timer = self.timer
        return twin

    def _for_attempt(self) -> Message:
        """A fresh copy of a fetched message. It is spelt out, as it runs for each message."""
        twin = _allocate(Message)
        twin.payload = self.payload
        twin._metadata = self._metadata.copy() if self._metadata else None
        twin.key = self.key
        twin.attempt = 1
        twin.deliveries = self.deliveries
        twin.published_at = self.published_at
        twin.receipt = self.receipt
        twin._uuid = self._uuid or self.uuid
        twin._delivery = self._delivery
        twin.to = twin.last_error = twin._acked = twin._retry_in = twin._callbacks = None
        twin.delay = twin.deliver_at = twin.timer = twin._random_uuid = None
        twin._withdrawn = False
        twin._marks = 0
        return twin

    def _carry(self, carried: dict[str, str]) -> None:
        """Add a call's metadata where it has none, in place of what an earlier call added."""
        metadata = self.metadata
        for name, value in getattr(self, "_carried", {}).items():
            if metadata.get(name) == value:
                del metadata[name]
        self._carried = {name: value for name, value in carried.items() if name not in metadata}
        metadata |= self._carried

    def _default_to(self, acked: bool) -> bool:
        """The verdict: `acked`, unless `ack` or `nack` was called first."""
        with _verdict_lock:
            if self._acked is None:
                self._acked = acked
            return self._acked

    def _decide(self, acked: bool, delay: float | None) -> bool:
        with _verdict_lock:
            if self._acked is not None:
                return self._acked is acked
            self._retry_in = delay
            self._acked = acked
        if self._delivery is not None:
            self._delivery.decided(self)
        return True


def delivery_of(message: Message) -> Delivery | None:
    """The delivery that `message` is an attempt of, or None if no router or `consume` gave it."""
    return message._delivery


def current_message() -> Message | None:
    """The message whose function is running, or None outside a call and in a batch."""
    return message if isinstance(message := running_message.get(), Message) else None


def size_of(message: Message) -> int:
    """About how many bytes the message holds."""
    size = len(message.payload) + len(message._uuid or "") + len(message.key or "")
    if metadata := message._metadata:
        size += sum(map(len, metadata)) + sum(map(len, metadata.values()))
    return size


def check_outgoing(messages: Sequence[object], *, can_delay: bool = False) -> bool:
    """Require messages that are fit to store: their fields may have been assigned anything.

    Inside a call, it gives them that call's correlation id and trace. Returns whether any has a
    `delay` or a `deliver_at`, which is refused unless `can_delay`.
    """
    any_delayed = check_storable(messages, can_delay)
    if running_message.get() is not None and (carried := carried_metadata()):
        for message in cast(Sequence[Message], messages):
            message._carry(carried)
    return any_delayed


def check_storable(messages: Sequence[object], can_delay: bool) -> bool:
    """The checks of `check_outgoing` alone."""
    any_delayed = False
    for message in messages:
        if not isinstance(message, Message):
            raise ArgumentTypeError(
                f"only a Message can be published, not {type(message).__name__}: wrap a value "
                "with Message.of(value), and pass a list as *messages"
            )
        if type(message.payload) is not bytes:
            message.payload = as_bytes(message.payload)
        if message._metadata:
            message._metadata = _checked(message._metadata)
        if (key := message.key) is not None and not (type(key) is str and key.isascii()):
            message.key = _checked_key(key)
        if message._uuid is not None and not message._uuid.isascii():
            check_text("uuid", message._uuid)
        if message.delay is not None:
            message.delay, any_delayed = _checked_delay(message.delay, message.deliver_at), True
        elif message.deliver_at is not None:
            message.deliver_at, any_delayed = _checked_time(message.deliver_at), True
        elif message.timer is not None:
            raise ArgumentError("a message with a timer needs a delay or a deliver_at")
    if any_delayed and not can_delay:
        raise ArgumentError(
            "this publisher cannot delay a message: publish it to Redis, SQLite or Postgres, and "
            "have a handler copy that topic here"
        )
    return any_delayed


def as_bytes(payload: object) -> bytes:
    """A payload in the form in which it is stored."""
    if isinstance(payload, str):
        return encode_text(check_text("payload", payload))
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    raise ArgumentTypeError(
        f"payload must be bytes or str, not {type(payload).__name__}: "
        "for JSON, use Message.of(value)"
    )


def _checked(metadata: Any) -> dict[str, str]:
    """The metadata itself if it is a dict of plain text, as it nearly always is. Else a copy."""
    if type(metadata) is dict:
        for name, value in metadata.items():
            if not (type(name) is type(value) is str and name.isascii() and value.isascii()):
                break
        else:
            return metadata
    if not isinstance(metadata, Mapping):
        raise ArgumentTypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    checked = {}
    for name, value in metadata.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise ArgumentTypeError(
                f"metadata must map str to str, but has {name!r}: {type(value).__name__}; "
                "convert it with str()"
            )
        checked[check_text("a name in metadata", name)] = check_text(f"metadata {name!r}", value)
    return checked


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise ArgumentTypeError(f"key must be a str, not {type(key).__name__}: use str(key)")
    return check_text("key", key)


def _checked_delay(delay: object, deliver_at: object) -> float:
    if deliver_at is not None:
        raise ArgumentError("a message takes delay or deliver_at, not both")
    if (
        seconds := check_duration("delay", delay, allow_zero=True)
    ) > _LONGEST_DELAY.total_seconds():
        raise ArgumentError(f"delay must be at most 100 years, not {seconds:g} seconds")
    return seconds


def _checked_time(deliver_at: object) -> datetime:
    if not isinstance(deliver_at, datetime):
        raise ArgumentTypeError(f"deliver_at must be a datetime, not {type(deliver_at).__name__}")
    if deliver_at.utcoffset() is None:
        raise ArgumentError("deliver_at needs a time zone, as datetime.now(UTC) has")
    if deliver_at > datetime.now(UTC) + _LONGEST_DELAY:
        raise ArgumentError(f"deliver_at must be within 100 years, not in {deliver_at.year}")
    return deliver_at
