import asyncio
import resource
import socket
import sys
from contextlib import suppress

import anyio
import pytest

from examples import chat_server
from tests.cli.command import Command
from tests.support.ports import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture
async def serve(tmp_path):
    """Starts a server and gives its port. Each must close cleanly, with its clients still there."""
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    servers = []

    async def start(*url):
        port = free_port()
        servers.append(Command(sys.executable, chat_server.__file__, port, *url, cwd=tmp_path))
        await servers[-1].said("Listening")
        return port

    yield start
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for server in servers:
        server.process.terminate()
    for server in servers:
        assert (await server.ended()).err == ""


async def join(port, name):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{name}\r\n".encode())
    assert await reader.readline() == f"Welcome, {name}.\n".encode()
    return reader, writer


async def test_a_thousand_clients_hear_every_line_in_order(serve):
    port = await serve()
    clients = [await join(port, f"client{n}") for n in range(1000)]
    clients[0][1].write(b"".join(b"line %d\n" % n for n in range(10)))

    expected = b"".join(b"client0: line %d\n" % n for n in range(10))
    with anyio.fail_after(60):
        for reader, _ in clients:
            assert await reader.readexactly(len(expected)) == expected


async def test_two_processes_make_one_room_through_redis(serve, own_redis):
    ada = await join(await serve(own_redis.url), "ada")
    bob = await join(await serve(own_redis.url), "bob")
    for (_, writer), line in [(ada, b"ada: hello\n"), (bob, b"bob: hello\n")]:
        writer.write(b"hel\x1blo\n")
        with anyio.fail_after(30):
            assert [await reader.readline() for reader, _ in (ada, bob)] == [line, line]


async def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(serve):
    port = await serve()
    with socket.create_connection(("127.0.0.1", port), timeout=30) as deaf:
        deaf.sendall(b"deaf\n")
        assert deaf.recv(100) == b"Welcome, deaf.\n"
        reader, writer = await join(port, "ada")
        line, rounds = b"x" * 4000 + b"\n", 200
        with anyio.fail_after(60):
            for _ in range(rounds):
                writer.write(line * 20)
                assert await reader.readexactly((len(line) + 5) * 20) == (b"ada: " + line) * 20

        heard = 0
        with suppress(ConnectionResetError):
            while chunk := deaf.recv(1 << 20):
                heard += len(chunk)
    assert heard < rounds * 20 * len(line)
