"""What a `kafka://` URL says. No complaint quotes it, since it may hold a password."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from headrace import ArgumentError
from headrace.pubsub.kafka._options import PASSED_ON

_FORM = (
    "kafka://[user:password@]host[:port][,host[:port]...][?option=value&...], with any of "
    "/ ? # @ in the login percent-encoded"
)
_URL = re.compile(r"kafka://(?:([^:/?#@]+):([^/?#@]*)@)?([^/?#@]+)/?(?:\?([^#@]*))?")


def _flag(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


_OPTIONS: dict[str, Callable[[str], object]] = {
    "session_timeout": float,
    "rebalance_grace": float,
    "timeout": float,
    "create_topics": _flag,
    "partitions": int,
    "read_committed": _flag,
    "key_hash": str,
    "compression": str,
    "client_id": str,
    "security_protocol": str,
    "sasl_mechanism": str,
    "group_instance_id": str,
    "client_rack": str,
}
_OPTIONS |= {name: int for name, default in PASSED_ON.items() if type(default) is int}


def arguments_in(url: str) -> dict[str, Any]:
    """The URL as keyword arguments for `KafkaPubSub`."""
    if not (parts := _URL.fullmatch(url)):
        raise ArgumentError(f"the Kafka URL is malformed. Its form is {_FORM}")
    user, password, servers, query = parts.groups()
    arguments: dict[str, Any] = {"bootstrap_servers": servers}
    if user:
        arguments |= {
            "sasl_plain_username": unquote(user),
            "sasl_plain_password": unquote(password),
        }
    for pair in filter(None, (query or "").split("&")):
        name, _, text = pair.partition("=")
        if name not in _OPTIONS:
            raise ArgumentError(
                f"the Kafka URL has an unknown option: choose from {', '.join(_OPTIONS)}"
            )
        try:
            arguments[name] = _OPTIONS[name](unquote(text))
        except ValueError:
            wanted = {_flag: "true or false", int: "a whole number"}.get(_OPTIONS[name], "a number")
            raise ArgumentError(f"{name} in the Kafka URL must be {wanted}") from None
    return arguments
