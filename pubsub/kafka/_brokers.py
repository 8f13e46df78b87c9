"""Requests to single brokers, each answered by a deadline."""

import asyncio
from collections import defaultdict
from contextlib import nullcontext, suppress
from typing import Any

from aiokafka.conn import AIOKafkaConnection
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.admin import SaslAuthenticateRequest

from headrace import BrokerError
from headrace.lowlevel import describe
from headrace.pubsub.kafka._arguments import Address

_SHARED_CONNECTIONS = 16
_NEVER_MS = 10**12  # Each request has one deadline for all its steps.


class LoginError(BrokerError):
    """A broker refused the login."""


class Brokers:
    """A pool of connections for each broker.

    Kafka answers a connection's requests one by one, so each request has a connection to itself:
    a heartbeat never waits behind a fetch.
    """

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        self.timeout = timeout
        self.closed = False
        self._options = options
        self._idle: defaultdict[Address, list[_Connection]] = defaultdict(list)
        self._turns: defaultdict[Address, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_SHARED_CONNECTIONS)
        )

    async def ask(self, address: Address, request: Any, *, waits_for: float = 0.0) -> Any:
        """The response. Raises `BrokerError`, within the timeout plus `waits_for`.

        The broker may get the request twice.
        """
        try:
            async with (
                asyncio.timeout(self.timeout + waits_for),
                nullcontext() if waits_for else self._turns[address],
            ):
                return await self._exchange(address, request)
        except SaslAuthenticationFailed:
            raise LoginError(
                f"Kafka at {address} refused the login: check the user name and password"
            ) from None
        except UnsupportedSaslMechanismError:
            raise LoginError(
                f"Kafka at {address} refused the login: it does not offer the sasl_mechanism "
                f"{self._options['sasl_mechanism']}"
            ) from None
        except TimeoutError:
            reason = f"did not answer within {self.timeout:g} s"
        except OSError as error:
            reason = f"cannot be reached: {error}"
        except KafkaError as error:
            protocol = self._options["security_protocol"]
            reason = f"went down, or does not take the security_protocol {protocol} ({error})"
        self._drop_idle(address)  # Or each of them would take a timeout to prove dead as well.
        raise BrokerError(f"Kafka at {address} {reason}")

    def close(self) -> None:
        """Drop the idle connections. From now on, each is dropped when its request ends."""
        self.closed = True
        for address in self._idle:
            self._drop_idle(address)

    def _drop_idle(self, address: Address) -> None:
        idle = self._idle[address]
        while idle:
            idle.pop().close()

    async def _exchange(self, address: Address, request: Any) -> Any:
        if idle := self._idle[address]:
            # A broker hangs up on a connection that was idle for long, or whose login has expired.
            with suppress(KafkaConnectionError):
                return await self._send(address, idle.pop(), request)
        return await self._send(address, await self._connect(address), request)

    async def _connect(self, address: Address) -> "_Connection":
        connection = _Connection(*address, request_timeout_ms=_NEVER_MS, **self._options)
        try:
            await connection.connect()
        except (KafkaError, OSError):
            raise
        except Exception as error:  # A token provider may raise anything.
            raise BrokerError(f"could not log in at {address}: {describe(error)}") from None
        return connection

    async def _send(self, address: Address, connection: "_Connection", request: Any) -> Any:
        try:
            response = await connection.send(request)
        except BaseException:
            connection.close()
            raise
        if self.closed:
            connection.close()
        else:
            self._idle[address].append(connection)
        return response


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    def send(self, request: Any, expect_response: bool = True) -> Any:
        # At DEBUG aiokafka logs every request, and this one holds the password.
        if isinstance(request, SaslAuthenticateRequest):
            request = _Unprintable(request)
        return super().send(request, expect_response)


class _Unprintable:
    """Stands in for a request, in all but its `repr`."""

    def __init__(self, request: Any) -> None:
        self._request = request

    def prepare(self, versions: Any) -> "_Unprintable":
        return _Unprintable(self._request.prepare(versions))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)
