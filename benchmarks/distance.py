"""A relay on loopback that makes each round trip a millisecond longer, as a network would."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


@contextmanager
def one_millisecond_away(url: str) -> Iterator[str]:
    """Another URL for the same server. It uses threads, since asyncio's timers are too coarse."""
    port = urlsplit(url).port
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=_accept, args=[listener, port], daemon=True).start()
        try:
            yield url.replace(f":{port}", f":{listener.getsockname()[1]}")
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, port: int) -> None:
    with suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for way in [(client, server, 0.001), (server, client, 0)]:
                threading.Thread(target=_pump, args=way, daemon=True).start()


def _pump(source: socket.socket, sink: socket.socket, delay: float) -> None:
    with source, suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(2**16):
            if delay:
                time.sleep(delay)
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
