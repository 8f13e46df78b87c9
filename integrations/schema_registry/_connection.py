"""Using confluent-kafka's blocking registry client from any event loop.

The client caches all that it learns. So work runs in a thread until it has succeeded once for its
schema, and from then on in place, where it needs no network.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError

from headrace import ArgumentError, BrokerError, Reject, RetryLater
from headrace.lowlevel import Notifier, describe, printable

T = TypeVar("T")

_DEFAULTS = {"timeout": 5.0, "max.retries": 0}  # The router does the retrying.
_PAUSE = 0.5
# Subject, version or schema not found; incompatible schema; invalid schema.
_REFUSALS = (40401, 40402, 40403, 409, 40901, 42201)
_SEVERAL_CLASSES = '. If the topic has several classes, pass subjects="topic_record"'


class RegistryDown(BrokerError, RetryLater):
    """Also a `RetryLater`, so that it spends no attempt when a function itself was encoding."""

    def __init__(self, reason: str) -> None:
        Exception.__init__(self, reason)
        self.permanent, self.seconds, self.counts = False, _PAUSE, False

    def __str__(self) -> str:
        return str(self.args[0])


def _telling_outages(method: Callable[..., Any]) -> Any:
    def ask(client: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(client, *args, **kwargs)
        except SchemaRegistryError as error:
            if error.error_code in _REFUSALS:
                hint = _SEVERAL_CLASSES if error.http_status_code == 409 else ""
                raise Reject(f"the schema registry says: {printable(str(error))}{hint}") from None
            reason = f"it answered with status {error.http_status_code}"
        except Exception as error:
            reason = describe(error)
        raise RegistryDown(f"cannot use the schema registry at {client.config()['url']}: {reason}")

    return ask


class _Client(SchemaRegistryClient):
    """Tells the registry's faults from a payload's, which raise the same classes of error."""

    get_schema = _telling_outages(SchemaRegistryClient.get_schema)
    get_schema_by_guid = _telling_outages(SchemaRegistryClient.get_schema_by_guid)
    get_version = _telling_outages(SchemaRegistryClient.get_version)
    get_latest_version = _telling_outages(SchemaRegistryClient.get_latest_version)
    lookup_schema = _telling_outages(SchemaRegistryClient.lookup_schema)
    register_schema_full_response = _telling_outages(
        SchemaRegistryClient.register_schema_full_response
    )


class Connection:
    """One process's clients, and what they have cached.

    Attributes:
        made: For the caller's serializers, which belong to these clients.
    """

    def __init__(self, url: str, config: Mapping[str, Any]) -> None:
        self.made: dict[object, Any] = {}
        self._warm: set[object] = set()
        self._running: dict[object, Future[Any]] = {}
        self._outages: dict[object, tuple[float, str]] = {}
        self._ended = Notifier()
        try:
            self._config = _DEFAULTS | _config_in(url) | dict(config)
            self.client = self._new_client()
        except (ValueError, TypeError, OSError) as error:
            reason = printable(str(error))
            raise ArgumentError(f"the schema registry's settings cannot work: {reason}") from None

    @cached_property
    def descriptors(self) -> SchemaRegistryClient:
        """For Protobuf schemas in binary form: a client caches only one form of each schema."""
        return self._new_client()

    async def run(self, key: object, work: Callable[[], T]) -> T:
        """Call `work`. After one success for `key`, no work for it may need the registry."""
        while key not in self._warm:
            until, reason = self._outages.get(key, (0.0, ""))
            if monotonic() < until:
                raise RegistryDown(reason)
            mine: Future[T] = Future()
            if (running := self._running.setdefault(key, mine)) is mine:
                threading.Thread(target=self._run, args=(key, work, mine), daemon=True).start()
            await self._ended.until(running.done)
            if running is mine:
                return mine.result()
        return work()

    def _run(self, key: object, work: Callable[[], T], outcome: Future[T]) -> None:
        try:
            result = work()
        except Exception as error:
            if isinstance(error, RegistryDown):
                self._outages[key] = monotonic() + _PAUSE, str(error)
            del self._running[key]
            outcome.set_exception(error)
        else:
            self._warm.add(key)
            del self._running[key]
            outcome.set_result(result)
        self._ended.notify()

    def _new_client(self) -> SchemaRegistryClient:
        client = _Client(self._config)
        weakref.finalize(self, client.close)
        return client


def _config_in(url: str) -> dict[str, Any]:
    """The login is taken out of the address, which the HTTP library logs."""
    config, addresses = {}, []
    for each in url.split(","):
        try:
            parts = urlsplit(each.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError("url must be http(s)://host:port, with any login percent-encoded")
        login, _, host = parts.netloc.rpartition("@")
        if login:
            config["basic.auth.user.info"] = unquote(login)
        addresses.append(parts._replace(netloc=host).geturl())
    return config | {"url": ",".join(addresses)}
