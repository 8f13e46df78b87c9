"""Loopback ports for servers that must come back at the same address."""

import itertools
import secrets
import socket
from contextlib import suppress

# Below the range that systems hand to outgoing connections: up there, any client could take the
# port of a server that is down for a restart.
_PORTS = range(10_000, 32_000)
# A random start keeps parallel test runs apart.
_turns = itertools.count(secrets.randbelow(len(_PORTS)))


def free_port() -> int:
    """A loopback port that nothing listens on, and a different one at each call."""
    for turn in itertools.islice(_turns, len(_PORTS)):
        port = _PORTS[turn % len(_PORTS)]
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no loopback port in {_PORTS} can be bound")
