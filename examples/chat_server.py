"""A TCP chat room. Each line goes through the bus, so any number of servers make one room.

python examples/chat_server.py 7000                      # alone, in memory
python examples/chat_server.py 7001 redis://localhost    # start several, each on its own port
nc localhost 7000                                        # type a name, then talk
"""

import asyncio
import sys
from contextlib import suppress

from headrace import BrokerError, Message, Publisher, Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url

LONGEST_LINE = 4096
MOST_UNREAD_BYTES = 256 * 1024


class Room:
    def __init__(self, bus: Publisher) -> None:
        self.bus = bus
        self.clients: set[asyncio.StreamWriter] = set()

    async def deliver(self, line: bytes) -> None:
        """Pass a line on to this server's clients, without waiting for any of them."""
        for client in self.clients:
            if client.transport.get_write_buffer_size() > MOST_UNREAD_BYTES:
                client.transport.abort()  # It has stopped reading.
            elif not client.is_closing():
                client.write(line)

    async def serve(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        """Publish what one client says. An overlong line or a broker's outage hangs up on it."""
        try:
            with suppress(ConnectionError, ValueError, BrokerError):
                name = readable(await reader.readline())
                self.clients.add(client)
                client.write(f"Welcome, {name}.\n".encode())
                async for line in reader:
                    await self.bus.publish("chat", Message(f"{name}: {readable(line)}\n"))
        finally:
            self.clients.discard(client)
            client.close()


def readable(line: bytes) -> str:
    """The line without the control characters that would act on other people's terminals."""
    return "".join(filter(str.isprintable, line.decode(errors="replace")))


async def main(port: str = "7000", url: str = "memory://") -> None:
    bus = from_url(url)
    room = Room(bus)
    router = Router("chat", bus)
    router.add_plugin(SignalsHandler())
    # With no group it is a broadcast: every server gets every line.
    delivery = router.add_handler("deliver", room.deliver, topic="chat", group=None)

    async with router:
        server = await asyncio.start_server(
            room.serve, "127.0.0.1", int(port), limit=LONGEST_LINE, backlog=1024
        )
        print(f"Listening on port {port}.", flush=True)
        await delivery.wait_stopped()
        server.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
