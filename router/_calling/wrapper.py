"""What `in_batches` and `in_processes` have in common."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from headrace._errors import LifecycleError


class WrappedFunction:
    """A handler function with tasks of its own, which run while its router has it entered.

    Attributes:
        handler_defaults: The options of `add_handler` that suit it.
    """

    handler_defaults: dict[str, object]
    _entered: AbstractAsyncContextManager[object] | None = None

    def _run(self) -> AbstractAsyncContextManager[object]:
        raise NotImplementedError

    async def __aenter__(self) -> None:
        if self._entered is not None:
            raise LifecycleError("another router is using this wrapped function: wrap it for each")
        self._entered = self._run()
        try:
            await self._entered.__aenter__()
        except BaseException:
            self._entered = None
            raise

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        assert self._entered is not None
        try:
            return await self._entered.__aexit__(*exc_info)
        finally:
            self._entered = None

    def _require_entered(self) -> None:
        if self._entered is None:
            raise LifecycleError(
                "a wrapped function must itself be the handler's function: give what in_batches "
                "or in_processes returns straight to add_handler"
            )
