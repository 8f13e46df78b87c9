"""A backend's settings, and their checks. No error quotes a possible secret."""

import asyncio
import inspect
import math
import re
import ssl
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple, Self, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import AuthenticationFailedError

from headrace import ArgumentError, ArgumentTypeError
from headrace.lowlevel import check_name, describe

T = TypeVar("T")

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "GSSAPI")
_DECIDED = {
    "it would break a promise": "acks enable_idempotence transactional_id transaction_timeout_ms "
    "enable_auto_commit auto_commit_interval_ms max_poll_interval_ms loop api_version",
    "handlers decode and encode": "key_serializer value_serializer key_deserializer "
    "value_deserializer",
    "pass the handler group= and start=": "group_id auto_offset_reset",
    "pass the handler prefetch=": "max_poll_records",
    "the topic's max.message.bytes is the limit": "max_request_size",
    "use key_hash": "partitioner",
    "use compression": "compression_type",
    "use read_committed": "isolation_level",
    "use timeout": "request_timeout_ms",
    "use session_timeout and rebalance_grace": "session_timeout_ms rebalance_timeout_ms",
}
_REFUSED = {name: reason for reason, names in _DECIDED.items() for name in names.split()}

PASSED_ON = {
    name: parameter.default
    for client in (AIOKafkaConsumer, AIOKafkaProducer)
    for name, parameter in inspect.signature(client).parameters.items()
    if name not in _REFUSED and name not in ("topics", "bootstrap_servers")
}
"""The options of the installed aiokafka that a user may set, with its defaults."""

_IDLE_MS = 180_000  # Azure drops a connection in silence after 240 s.


class Address(NamedTuple):
    """Where a broker listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, repr=False)
class Options:
    """The checked arguments of a `KafkaPubSub`.

    Attributes:
        new_partitions: For a missing topic: -1 for the broker's default, or None not to create it.
        batch_bytes: The user's `max_batch_size`.
        instance_id: For static membership.
        passed: Those for aiokafka.
    """

    servers: list[Address]
    session_timeout: float
    rebalance_grace: float | None
    timeout: float
    new_partitions: int | None
    read_committed: bool
    key_hash: str
    compression: str | None
    batch_bytes: int | None
    instance_id: str | None
    passed: dict[str, Any]

    def for_running_loop(self) -> Self:
        """A copy whose token provider, if any, is called on this event loop from any other."""
        if (provider := self.passed.get("sasl_oauth_token_provider")) is None:
            return self
        return replace(self, passed=self.passed | {"sasl_oauth_token_provider": _Tokens(provider)})

    def for_client(self, client: Callable[..., object], **defaults: object) -> dict[str, Any]:
        """The arguments for a client or a connection. The user's override the `defaults`."""
        accepted = inspect.signature(client).parameters
        options = {
            "connections_max_idle_ms": _IDLE_MS,
            "max_idle_ms": self.passed.get("connections_max_idle_ms", _IDLE_MS),
            "request_timeout_ms": math.ceil(self.timeout * 500),  # leaves time for a second try
            "isolation_level": "read_committed" if self.read_committed else "read_uncommitted",
            **defaults,
            **self.passed,
        }
        return {name: value for name, value in options.items() if name in accepted}


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, provider: AbstractTokenProvider) -> None:
        self.extensions = provider.extensions
        self._provider = provider
        self._loop = asyncio.get_running_loop()

    async def token(self) -> Any:
        try:
            call = asyncio.run_coroutine_threadsafe(self._provider.token(), self._loop)
            return await asyncio.wrap_future(call)
        except Exception as error:  # Any other kind would end aiokafka's background tasks.
            raise AuthenticationFailedError(describe(error)) from None


def check_servers(servers: object) -> list[Address]:
    """Require `host:port` items, in a list or joined by commas."""
    items = servers.split(",") if isinstance(servers, str) else servers
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise ArgumentTypeError("bootstrap_servers must be a string, or a list of strings")
    matches = [_ADDRESS.fullmatch(item.strip()) for item in items]
    addresses = [Address(m[1] or m[2], int(m[3] or 9092)) for m in matches if m]
    if not items or len(addresses) < len(items) or not all(0 < a.port < 2**16 for a in addresses):
        is_url = any("://" in item for item in items)
        raise ArgumentError(
            "bootstrap_servers must be host:port[,host:port...]"
            + (". For a kafka:// URL, use headrace.pubsub.from_url" if is_url else "")
        )
    return addresses


def check_topic(topic: object) -> str:
    """Require a name that Kafka allows."""
    if not _TOPIC.fullmatch(name := check_name("topic", topic)) or name in (".", ".."):
        raise ArgumentError(
            f"Kafka does not allow the topic name {name!r}: use up to 249 ASCII letters, digits, "
            "dots, hyphens and underscores"
        )
    return name


def check_instance_id(name: object) -> str | None:
    """Require None, or a name that Kafka allows."""
    if name is None or (isinstance(name, str) and _TOPIC.fullmatch(name)):
        return name
    raise ArgumentError("group_instance_id may hold only ASCII letters, digits, '.', '-' and '_'")


def check_choice(argument: str, value: T, choices: Collection[object]) -> T:
    """Require one of `choices`."""
    if value not in list(choices):
        raise ArgumentError(f"{argument} must be one of {', '.join(map(repr, choices))}")
    return value


def check_passed_on(given: dict[str, Any]) -> dict[str, Any]:
    """Require options that aiokafka has and that can work, and add those that they imply."""
    for name, value in given.items():
        if name not in PASSED_ON:
            reason = _REFUSED.get(name, "nor have aiokafka's consumer and producer")
            raise ArgumentTypeError(f"KafkaPubSub has no option {name!r}: {reason}")
        is_number = isinstance(value, int) and value >= 0
        if type(PASSED_ON[name]) is int and not (is_number or value is None):
            raise ArgumentError(f"{name} must be a whole number, 0 or more")
    options = {name: value for name, value in given.items() if value is not None}
    check_name("client_id", options.setdefault("client_id", "headrace"))
    has_tls = "ssl_context" in options
    has_login = any(name.startswith("sasl_") for name in options)
    implied = "SASL_SSL" if has_login else "SSL" if has_tls else "PLAINTEXT"
    protocol = options.setdefault("security_protocol", implied)
    check_choice("security_protocol", protocol, _PROTOCOLS)
    if protocol.endswith("SSL"):
        if not has_tls:
            options["ssl_context"] = ssl.create_default_context()
        elif not isinstance(options["ssl_context"], ssl.SSLContext):
            raise ArgumentTypeError("ssl_context must be an ssl.SSLContext")
    elif has_tls:
        raise ArgumentError(f"{protocol} would ignore ssl_context: use SSL or SASL_SSL")
    if protocol.startswith("SASL"):
        _check_login(options)
    elif has_login:
        raise ArgumentError(f"{protocol} would ignore the login: use SASL_SSL or SASL_PLAINTEXT")
    return options


def _check_login(options: dict[str, Any]) -> None:
    mechanism = options.setdefault("sasl_mechanism", "PLAIN")
    match check_choice("sasl_mechanism", mechanism, _MECHANISMS):
        case "GSSAPI":
            if find_spec("gssapi") is None:
                raise ArgumentError("GSSAPI needs the gssapi package: install aiokafka[gssapi]")
        case "OAUTHBEARER":
            if not isinstance(options.get("sasl_oauth_token_provider"), AbstractTokenProvider):
                raise ArgumentTypeError(
                    "sasl_oauth_token_provider must be an aiokafka.abc.AbstractTokenProvider"
                )
        case _:
            for name in ("sasl_plain_username", "sasl_plain_password"):
                check_name(name, options.get(name))
