"""Closing a backend with its last user."""

from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from headrace._loops import fork_safe_lock

_lock = fork_safe_lock()
_shares_by_backend: "WeakValueDictionary[int, WeakSet[Share]]" = WeakValueDictionary()


class _Closable(Protocol):
    async def aclose(self) -> None: ...


class Share:
    """One user's share in a backend that it was given. The last share to be closed closes it."""

    def __init__(self, backend: _Closable) -> None:
        self._backend = backend
        with _lock:
            self._shares = _shares_by_backend.setdefault(id(backend), WeakSet())
            self._shares.add(self)

    async def aclose(self) -> None:
        """Give up the share. It may be called twice."""
        with _lock:
            self._shares.discard(self)
            is_last = not self._shares
        if is_last:
            await self._backend.aclose()
