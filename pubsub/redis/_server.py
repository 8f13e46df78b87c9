"""Commands to a Redis, with a deadline, and with errors that say what happened where."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import count, takewhile
from time import monotonic
from typing import Any

from redis.asyncio import SentinelConnectionPool
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from headrace import BrokerError
from headrace.pubsub._connections import PerLoop
from headrace.pubsub.redis._node import Argument, Command, Enough, Node
from headrace.pubsub.redis._refusals import (
    LoginError,
    RefusedError,
    is_from_replica,
    is_redirection,
    text_of,
)
from headrace.pubsub.redis._sentinel import SentinelTopology
from headrace.pubsub.redis._settings import Client, address_of, pools_of, remap_of
from headrace.pubsub.redis._topology import Topology

_MIGRATION_POLL = 0.05


class Server:
    """A single Redis, one that Sentinel names, or a cluster.

    Attributes:
        address: For messages. It never holds the password.
        database: Equal for two that reach the same data by the same address.
    """

    def __init__(self, url_or_client: str | Client, timeout: float) -> None:
        pools = pools_of(url_or_client)
        self.address = ",".join(map(address_of, pools))
        self.database = (self.address, int(pools[0].connection_kwargs.get("db", 0)))
        self.closed = False
        self.topologies: PerLoop[Topology | SentinelTopology] = PerLoop(
            "Redis",
            partial(SentinelTopology, pools[0])
            if isinstance(pools[0], SentinelConnectionPool) and pools[0].is_master
            else partial(Topology, pools, remap_of(url_or_client)),
            lambda topology: topology.aclose(),
        )
        self._timeout = timeout

    async def call(self, *command: Argument, at: str | Node, blocks_for: float = 0.0) -> Any:
        """The reply to a command on the key, or to the node, that `at` gives.

        Raises `BrokerError`, within the timeout plus `blocks_for`.
        """
        return (await self.pipeline([command], at=at, blocks_for=blocks_for))[0]

    async def pipeline(
        self,
        commands: Sequence[Command],
        enough: Enough | None = None,
        *,
        at: str | Node,
        blocks_for: float = 0.0,
    ) -> list[Any]:
        """As `call`, for commands that share a round trip.

        The replies end early at one that is `enough`, though every command may have been run. With
        `enough`, a refusal of any command but the first ends them too, and is not raised.
        """
        if self.closed:
            raise BrokerError("this RedisPubSub is closed: make a new one", permanent=True)
        topology, node = self.topologies.get(), None
        try:
            async with asyncio.timeout(self._timeout + blocks_for):
                node = at if isinstance(at, Node) else await topology.node_for(at)
                return await self._send(topology, node, commands, enough, blocks_for > 0)
        except ResponseError as error:
            raise RefusedError(self.address, text_of(error)) from None
        except AuthenticationError:
            failure: BrokerError = LoginError(self.address)
        except TimeoutError:
            failure = BrokerError(
                f"Redis at {self.address} did not answer within {self._timeout:g} s"
            )
        except (RedisError, OSError) as error:
            failure = BrokerError(f"Redis at {self.address} cannot be reached: {error}")
        topology.invalidate()
        if node is not None:
            await node.reconnect()
        raise failure

    async def run(self, script: str, keys: Sequence[str], *arguments: Argument) -> Any:
        """The result of a Lua script, which is sent by its hash once the server knows it."""
        sha = _sha_of(script)
        try:
            return await self.call("EVALSHA", sha, len(keys), *keys, *arguments, at=keys[0])
        except RefusedError as error:
            if error.code != "NOSCRIPT":
                raise
        return await self.call("EVAL", script, len(keys), *keys, *arguments, at=keys[0])

    async def aclose(self) -> None:
        """Refuse further commands, and drop every connection."""
        self.closed = True
        await self.topologies.aclose()

    async def _send(
        self,
        topology: Topology | SentinelTopology,
        node: Node,
        commands: Sequence[Command],
        enough: Enough | None,
        blocking: bool,
    ) -> list[Any]:
        """Send the commands again only if Redis says of each that it was not carried out."""
        asking, give_up_at = False, monotonic() + 0.8 * self._timeout
        for attempt in count():
            replies = await node.send(commands, enough, blocking=blocking, asking=asking)
            refusals = [text_of(reply) for reply in replies if isinstance(reply, ResponseError)]
            if not refusals:
                break
            if any(map(is_from_replica, refusals)):
                await node.reconnect()  # Its address may lead to a new primary by now.
                topology.invalidate()
                repeat = not attempt and all(text.startswith("READONLY ") for text in refusals)
            else:
                repeat = all(map(is_redirection, refusals)) and monotonic() < give_up_at
            code, _, detail = refusals[0].partition(" ")
            if code in ("MOVED", "CLUSTERDOWN"):
                topology.invalidate()
            if not repeat or len(refusals) < len(commands):
                if enough is None or isinstance(replies[0], ResponseError):
                    raise RefusedError(self.address, refusals[0])
                return list(takewhile(lambda reply: not isinstance(reply, ResponseError), replies))
            if code in ("MOVED", "ASK") and isinstance(topology, Topology):
                host, _, port = detail.partition(" ")[2].rpartition(":")
                node, asking = topology.member(host, int(port)), code == "ASK"
            if attempt > 1:
                await asyncio.sleep(_MIGRATION_POLL)
        return replies


def entries_of(reply: Any) -> list[tuple[bytes, list[bytes]]]:
    """The ids and fields in the reply to a read of one stream, in RESP3 or RESP2."""
    if not reply:
        return []
    [(_, entries)] = reply.items() if isinstance(reply, dict) else reply
    return list(entries)


@lru_cache(maxsize=256)
def _sha_of(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
