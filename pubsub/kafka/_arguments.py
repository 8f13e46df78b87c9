"""Checks of the arguments that are particular to Kafka. None of them quotes a possible secret."""

import re
import ssl
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from aiokafka import conn
from aiokafka.abc import AbstractTokenProvider

from headrace import ArgumentError, ArgumentTypeError
from headrace.lowlevel import check_name

T = TypeVar("T")

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "GSSAPI")
_CONNECTION_OPTIONS = (
    "client_id",
    "security_protocol",
    "ssl_context",
    "sasl_mechanism",
    "sasl_plain_username",
    "sasl_plain_password",
    "sasl_oauth_token_provider",
    "sasl_kerberos_service_name",
    "sasl_kerberos_domain_name",
)


class Address(NamedTuple):
    """Where a broker listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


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


def check_choice(argument: str, value: T, choices: Collection[object]) -> T:
    """Require one of `choices`."""
    if value not in list(choices):
        raise ArgumentError(f"{argument} must be one of {', '.join(map(repr, choices))}")
    return value


def check_connection_options(given: dict[str, Any]) -> dict[str, Any]:
    """Require SASL and TLS settings that can work, and add those that they imply."""
    for name in given:
        if name not in _CONNECTION_OPTIONS:
            raise ArgumentTypeError(
                f"KafkaPubSub has no option {name!r}. The options that pass through to aiokafka "
                f"are {', '.join(_CONNECTION_OPTIONS)}"
            )
    options = {name: value for name, value in given.items() if value is not None}
    check_name("client_id", options.setdefault("client_id", "headrace"))
    has_tls = "ssl_context" in options
    has_login = any(name.startswith("sasl_") for name in options)
    protocol = options.setdefault("security_protocol", _PROTOCOLS[2 * has_login + has_tls])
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
            if conn.gssapi is None:
                raise ArgumentError("GSSAPI needs the gssapi package: install aiokafka[gssapi]")
        case "OAUTHBEARER":
            if not isinstance(options.get("sasl_oauth_token_provider"), AbstractTokenProvider):
                raise ArgumentTypeError(
                    "sasl_oauth_token_provider must be an aiokafka.abc.AbstractTokenProvider"
                )
        case _:
            for name in ("sasl_plain_username", "sasl_plain_password"):
                check_name(name, options.get(name))
