"""Async context managers that several handlers share."""

import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup

from headrace._errors import LifecycleError
from headrace._loops import Notifier


@dataclass(slots=True)
class _Use:
    users: int = 0
    entered: bool = False
    ended: bool = False
    error: Exception | None = None
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Resources:
    """Keeps each context manager entered for as long as anyone uses it.

    Each lives in a task of its own, since it may hold a task group or a cancel scope, and its
    users come and go in any order. `on_error` gets what one raises after it has been entered.
    """

    def __init__(self, tasks: TaskGroup, on_error: Callable[[Exception], None]) -> None:
        self._tasks = tasks
        self._on_error = on_error
        self._uses: dict[int, _Use] = {}
        self._changed = Notifier()

    @asynccontextmanager
    async def using(self, candidates: Iterable[object]) -> AsyncIterator[None]:
        """Enter, in order, each candidate's `lifespan()`, or the candidate if it can be entered."""
        async with AsyncExitStack() as stack:
            for candidate in candidates:
                if _has_lifespan(candidate) or isinstance(candidate, AbstractAsyncContextManager):
                    await stack.enter_async_context(self._use(candidate))
            yield

    @asynccontextmanager
    async def _use(self, resource: object) -> AsyncIterator[None]:
        key = id(resource)
        # One that its last user is just leaving must be out before it is entered again.
        await self._changed.until(lambda: key not in self._uses or self._uses[key].users)
        if (use := self._uses.get(key)) is None:
            use = self._uses[key] = _Use()
            self._tasks.start_soon(self._hold, resource, use)
        use.users += 1
        try:
            await self._changed.until(lambda: use.entered or use.ended)
            if use.error is not None:
                raise use.error
            yield
        finally:
            use.users -= 1
            if not use.users and not use.entered:
                use.scope.cancel()
            self._changed.notify()
            await self._changed.until(lambda: use.users or use.ended)

    async def _hold(self, resource: Any, use: _Use) -> None:
        try:
            with use.scope:
                async with resource.lifespan() if _has_lifespan(resource) else resource:
                    use.entered = True
                    self._changed.notify()
                    await self._changed.until(lambda: not use.users)
        except Exception as error:
            if use.entered:
                self._on_error(error)
            else:
                use.error = error
        finally:
            use.ended = True
            del self._uses[id(resource)]
            self._changed.notify()


def _has_lifespan(candidate: object) -> bool:
    """For one whose own `async with` means something else, as a `Throttle`'s does."""
    return inspect.isfunction(getattr(type(candidate), "lifespan", None))


class RouterScope:
    """A router's overrides of dependencies, and those that live as long as it does."""

    def __init__(self) -> None:
        self.overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._kept: dict[Hashable, _Kept] = {}
        self._resources: Resources | None = None
        self._exits = AsyncExitStack()

    @asynccontextmanager
    async def running(self, resources: Resources) -> AsyncIterator[None]:
        """Allow `keep` during the block. Leaving it ends what was kept, the newest first."""
        self._resources = resources
        async with self._exits:
            yield

    async def keep(
        self, key: Hashable, make: Callable[[], AbstractAsyncContextManager[Any]]
    ) -> Any:
        """The value of the context manager, which is made and entered once for each key."""
        if self._resources is None:
            raise LifecycleError("a dependency with scope='router' needs a running router")
        kept = self._kept.setdefault(key, _Kept(make))
        if not kept.is_held:
            await self._exits.enter_async_context(self._resources.using([kept]))
            kept.is_held = True
        return kept.value


class _Kept:
    def __init__(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._make = make
        self.is_held = False

    async def __aenter__(self) -> None:
        self._entered = self._make()
        self.value = await self._entered.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._entered.__aexit__(*exc_info)
