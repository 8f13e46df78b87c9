"""Commands to a Redis, with a deadline, and with errors that say what happened where."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterCrossSlotError,
    MovedError,
    NoScriptError,
    RedisError,
    ResponseError,
)

from headrace import BrokerError
from headrace.pubsub._connections import PerLoop
from headrace.pubsub.redis._node import Argument, Command, Enough, Node
from headrace.pubsub.redis._settings import Client, address_of, pools_of
from headrace.pubsub.redis._topology import Topology

__all__ = ["Argument", "RefusedError", "Server", "entries_of"]

_CROSS_SLOT = "on a cluster, topics used in one step need one hash tag, as in {a} and {a}.out"


class RefusedError(BrokerError):
    """Redis answered a command with an error.

    Attributes:
        reply: The error's text.
    """

    def __init__(self, address: str, reply: str) -> None:
        super().__init__(f"Redis at {address} refused a command: {reply}")
        self.reply = reply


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
        self.topologies = PerLoop("Redis", lambda: Topology(pools), Topology.aclose)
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
        """As `call`, for commands that share a round trip. See `Node.send`."""
        if self.closed:
            raise BrokerError("this RedisPubSub is closed: make a new one", permanent=True)
        topology, node = self.topologies.get(), None
        try:
            async with asyncio.timeout(self._timeout + blocks_for):
                node = at if isinstance(at, Node) else await topology.node_for(at)
                return await _send(topology, node, commands, enough, blocks_for > 0)
        except ResponseError as error:
            raise RefusedError(self.address, _reply_of(error)) from None
        except AuthenticationError:
            reason = "refused the login: check the user name and password"
        except TimeoutError:
            reason = f"did not answer within {self._timeout:g} s"
        except (RedisError, OSError) as error:
            reason = f"cannot be reached: {error}"
        topology.invalidate()
        if node is not None:
            await node.drop_idle()
        raise BrokerError(f"Redis at {self.address} {reason}")

    async def run(self, script: str, keys: Sequence[str], *arguments: Argument) -> Any:
        """The result of a Lua script, which is sent by its hash once the server knows it."""
        sha = _sha_of(script)
        try:
            return await self.call("EVALSHA", sha, len(keys), *keys, *arguments, at=keys[0])
        except RefusedError as error:
            if error.reply != "NOSCRIPT":
                raise
        return await self.call("EVAL", script, len(keys), *keys, *arguments, at=keys[0])

    async def aclose(self) -> None:
        """Refuse further commands, and drop every connection."""
        self.closed = True
        await self.topologies.aclose()


async def _send(
    topology: Topology, node: Node, commands: Sequence[Command], enough: Enough | None, blocks: bool
) -> list[Any]:
    try:
        return await node.send(commands, enough, blocking=blocks)
    except AskError as redirect:  # It has not been carried out, so it is safe to send again.
        node = topology.member(redirect.host, redirect.port)
        if not isinstance(redirect, MovedError):
            asked = [step for command in commands for step in (("ASKING",), command)]
            return (await node.send(asked, blocking=blocks))[1::2]
    topology.invalidate()
    return await node.send(commands, enough, blocking=blocks)


def entries_of(reply: Any) -> list[tuple[bytes, list[bytes]]]:
    """The ids and fields in the reply to a read of one stream, in RESP3 or RESP2."""
    if not reply:
        return []
    [(_, entries)] = reply.items() if isinstance(reply, dict) else reply
    return list(entries)


def _reply_of(error: ResponseError) -> str:
    if isinstance(error, NoScriptError):
        return "NOSCRIPT"
    if isinstance(error, ClusterCrossSlotError):
        return _CROSS_SLOT
    return str(error).partition(", with args")[0]  # The arguments may be a login.


@lru_cache(maxsize=256)
def _sha_of(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
