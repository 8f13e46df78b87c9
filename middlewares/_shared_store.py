"""The store in which a middleware keeps what several processes share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headrace import BrokerError
from headrace.backend import link_store
from headrace.lowlevel import Log


class SharedStore:
    """A middleware's `store=`, and which of its errors are waited out."""

    def __init__(self, owner: str, store: object, redis: object) -> None:
        self.link = link_store(owner, store, redis=redis)
        self._owner = owner
        self._log = Log()
        self._routers = 0

    @asynccontextmanager
    async def using(self, space: str) -> AsyncIterator[None]:
        """Raise `BrokerError` if the store refuses the login, or access to `space`."""
        async with self.link:
            if self.link:
                try:
                    await self.link.get().read_records(space, [""])
                except BrokerError as error:
                    self.failed(error)
            self._routers += 1
            try:
                yield
            finally:
                self._routers -= 1

    def failed(self, error: BrokerError) -> None:
        """Log an error. Under a running router even a refusal is waited out, to poison nothing."""
        if error.permanent and not self._routers:
            raise BrokerError(f"{self._owner}: {error}", permanent=True) from None
        self._log.warning(f"{self._owner} is waiting for its store", error=str(error))
