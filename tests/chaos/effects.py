"""What a stage writes in a transaction of its own, on a backend that has an inbox."""

import threading

import anyio

from headrace import Message, blocking
from tests.chaos.record import number_in, payload
from tests.support.databases import connect


class Effects:
    """Adds a row and publishes an output, once for each message."""

    def __init__(self, url: str, bus: object, target: str) -> None:
        self._url = url
        self._is_sqlite = url.startswith("sqlite")
        self._bus = blocking(bus)
        self._target = target
        self._threads = anyio.CapacityLimiter(1 if self._is_sqlite else 4)
        self._local = threading.local()

    async def apply(self, message: Message) -> None:
        await anyio.to_thread.run_sync(self._apply, message, limiter=self._threads)

    def _apply(self, message: Message) -> None:
        connection = vars(self._local).pop("connection", None) or self._connect()
        number = number_in(message.payload)
        output = Message(payload(self._target, number), key=message.key)
        try:
            connection.execute("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")
            connection.execute(f"INSERT INTO effects VALUES ({number})")
            self._bus.mark_handled(connection, message)
            self._bus.publish_in(connection, self._target, output)
            connection.execute("COMMIT")
        except Exception:
            connection.close()  # which rolls back
            raise
        self._local.connection = connection

    def _connect(self):
        connection = connect(self._url)
        if self._is_sqlite:  # No fault cuts the power, and a sync for each call would take minutes.
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
        return connection
