"""Plain connections to the brokers, with errors that say why one failed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiokafka import errors

from headrace import BrokerError
from headrace.pubsub.kafka._errors import LoginError
from headrace.pubsub.kafka._internals import MetadataRequest, create_conn
from headrace.pubsub.kafka._options import Address, Options


class Brokers:
    """Keeps one connection, for metadata, to whichever broker answers.

    Attributes:
        contacts: The bootstrap servers and the brokers that they named; those that failed last.
    """

    def __init__(self, options: Options) -> None:
        self.contacts = list(options.servers)
        self._options = options
        self._connection: Any = None
        self._connecting = asyncio.Lock()

    async def metadata(self, topics: list[str]) -> Any:
        """Kafka's description of its brokers and of `topics`, none of which it creates."""
        request = MetadataRequest(topics)
        if (connection := self._connection) is not None:
            # It may have been dropped, even in silence, because it was idle or its login expired.
            with suppress(errors.KafkaError, TimeoutError):
                async with asyncio.timeout(self._options.timeout / 3):
                    return self._learn(await connection.send(request))
            connection.close()
        problems = []
        for address in list(self.contacts):
            try:
                with self._explained(address):
                    return self._learn(await (await self._shared(address)).send(request))
            except BaseException as error:
                # Also when cancelled: the caller's deadline may be what a hung broker ran into.
                self.contacts = sorted(self.contacts, key=address.__eq__)
                if isinstance(error, LoginError) or not isinstance(error, BrokerError):
                    raise
                problems.append(str(error))
        raise BrokerError("; ".join(problems))

    async def ask(self, node: int, request: Any) -> Any:
        """The response of the broker with that id, on a connection of its own."""
        if (address := _addresses_in(await self.metadata([])).get(node)) is None:
            raise BrokerError(f"Kafka's broker {node} is down")
        with self._explained(address):
            connection = await self._connect(address)
            try:
                return await connection.send(request)
            finally:
                connection.close()

    def _learn(self, metadata: Any) -> Any:
        current = [*self._options.servers, *_addresses_in(metadata).values()]
        self.contacts = list(dict.fromkeys([a for a in self.contacts if a in current] + current))
        return metadata

    async def _shared(self, address: Address) -> Any:
        async with self._connecting:
            if self._connection is None or not self._connection.connected():
                self._connection = await self._connect(address)
            return self._connection

    async def _connect(self, address: Address) -> Any:
        return await create_conn(*address, **self._options.for_client(create_conn))

    @contextmanager
    def _explained(self, address: Address) -> Iterator[None]:
        kind, passed = BrokerError, self._options.passed
        try:
            yield
            return
        except errors.SaslAuthenticationFailed:
            kind, reason = LoginError, "refused the login: check the user name and password"
        except errors.UnsupportedSaslMechanismError:
            kind = LoginError
            reason = f"refused the login: it does not offer {passed['sasl_mechanism']}"
        except errors.AuthenticationFailedError as error:
            raise BrokerError(f"could not log in at {address}: {error.args[0]}") from None
        except TimeoutError:
            reason = f"did not answer within {self._options.timeout / 2:g} s"
        except (errors.KafkaError, ConnectionResetError) as error:
            protocol = passed["security_protocol"]
            reason = f"went down, or does not take the security_protocol {protocol} ({error!r})"
        except OSError as error:
            reason = f"cannot be reached: {error}"
        raise kind(f"Kafka at {address} {reason}")


def _addresses_in(metadata: Any) -> dict[int, Address]:
    return {node: Address(host, port) for node, host, port, *_ in metadata.brokers}
