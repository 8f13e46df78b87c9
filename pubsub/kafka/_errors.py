"""aiokafka's errors, as `BrokerError`s that say what to do."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka import errors

from headrace import BrokerError

# By name, since aiokafka wraps some errors in a plain `KafkaError` that only quotes them.
_PERMANENT = {
    "InvalidSessionTimeoutError": "set session_timeout between the broker's "
    "group.min.session.timeout.ms and group.max.session.timeout.ms",
    "InconsistentGroupProtocolError": "the group's other members must allow the same assignor",
    "FencedInstanceIdError": "another member has the same group_instance_id",
    "TopicAuthorizationFailedError": "this login needs an ACL for the topic",
    "GroupAuthorizationFailedError": "this login needs an ACL for the group",
}


class LoginError(BrokerError):
    """A broker refused the login."""


class MissingTopicError(BrokerError):
    """The cluster has no such topic."""


class ClientError(BrokerError):
    """One of aiokafka's clients raised `error`."""

    def __init__(self, action: str, error: errors.KafkaError, advice: str | None = None) -> None:
        name = next((name for name in _PERMANENT if name in repr(error)), "")
        reason = ": ".join(filter(None, [str(error), advice or _PERMANENT.get(name)]))
        super().__init__(f"Kafka could not {action}: {reason}", permanent=bool(name))
        self.error = error


def is_transient(error: BrokerError) -> bool:
    """Whether a healthy cluster gives such an error now and then, as when a leader moves."""
    return isinstance(error, ClientError) and error.error.retriable


def require(code: int, action: str, advice: str | None = None) -> None:
    """Raise `ClientError` unless a response's `code` means success."""
    if code:
        kind = errors.for_code(code)
        error = kind() if kind.errno == code else errors.KafkaError(f"error {code}")
        raise ClientError(action, error, advice)


@asynccontextmanager
async def translated(action: str, seconds: float | None = None) -> AsyncIterator[None]:
    """End the block by a deadline, if one is given, and raise `BrokerError` for any failure."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except (TimeoutError, errors.KafkaTimeoutError):
        raise BrokerError(f"Kafka did not answer in time when asked to {action}") from None
    except errors.KafkaError as error:
        raise ClientError(action, error) from None
