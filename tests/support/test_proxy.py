import socket
from contextlib import ExitStack

import pytest

from tests.support import Proxy, free_port


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def proxy(listener):
    with Proxy(listener.getsockname()[1]) as proxy:
        yield proxy


@pytest.fixture
def connect(listener, proxy):
    """Makes a connection through the proxy, and gives its client's and its server's end."""
    with ExitStack() as stack:

        def connect():
            client = socket.create_connection(("127.0.0.1", proxy.port))
            return stack.enter_context(client), stack.enter_context(listener.accept()[0])

        yield connect


def carry(data, source, sink):
    source.sendall(data)
    return sink.recv(100)


def test_a_cut_ends_old_connections_and_allows_new_ones(proxy, connect):
    client, server = connect()
    assert carry(b"ping", client, server) == b"ping"
    proxy.cut()
    assert client.recv(100) == server.recv(100) == b""
    client, server = connect()
    assert carry(b"pong", server, client) == b"pong"


def test_a_stall_holds_bytes_until_resumed(proxy, connect):
    client, server = connect()
    proxy.stall()
    server.settimeout(0.1)
    with pytest.raises(TimeoutError):
        carry(b"ping", client, server)
    proxy.resume()
    server.settimeout(None)
    assert server.recv(100) == b"ping"


def test_only_the_reply_to_the_next_match_is_dropped(proxy, connect):
    dropped = proxy.drop_reply_to(b"XADD")
    client, server = connect()
    assert carry(b"PING", client, server) == b"PING"
    assert carry(b"PONG", server, client) == b"PONG"
    assert carry(b"XA", client, server) + carry(b"DD", client, server) == b"XADD"
    assert not dropped.is_set()
    assert carry(b"OK", server, client) == b""
    assert dropped.wait(10)

    client, server = connect()
    assert carry(b"XADD", client, server) == b"XADD"
    assert carry(b"OK", server, client) == b"OK"


def test_a_client_is_dropped_when_the_server_is_down():
    with Proxy(free_port()) as proxy, socket.create_connection(("127.0.0.1", proxy.port)) as client:
        assert client.recv(100) == b""
