"""Loopback ports for servers that must come back at the same address.

A port is not bound while its server starts or is down, so testing it does not show that it is
free. Each process therefore claims a block of ports for good, by binding the first one for UDP.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

# Below the range that systems hand to outgoing connections: up there, any client could take the
# port of a server that is down for a restart.
_BLOCKS = range(10_000, 32_000, 100)


def _claimed_ports() -> Iterator[int]:
    claims = []
    for first in _BLOCKS:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", first))
        except OSError:
            claim.close()
        else:
            claims.append(claim)
            yield from range(first, first + _BLOCKS.step)


_ports = _claimed_ports()
_lock = threading.Lock()


def free_port() -> int:
    """A loopback port that nothing listens on, and that no other call in any process is given."""
    with _lock:
        for port in _ports:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
    raise OSError(f"no loopback port in {_BLOCKS} can be bound")
