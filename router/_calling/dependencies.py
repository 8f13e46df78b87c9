"""Making a function's dependencies, around each call.

The factories are put in order once, and again only if the router's overrides change. Each call then
nests them, as `with` statements would. Plain factories run where the function does: in its thread
if it has one, since a connection may belong to the thread that opened it.
"""

import inspect
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel

from headrace._calling.signature import Dependency, Needs, Scope, Signature
from headrace._calling.threads import in_threads
from headrace._context import current_context
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._resources import RouterScope
from headrace._tasks import is_cancelled, stepped

_CLEAN_UP_GRACE = 1.0  # for generators, after their call is cancelled

# Made once, since decorating a function takes longer than running most generators.
_async_context: Callable[[Any], Any] = asynccontextmanager(lambda generator: generator)
_context: Callable[[Any], Any] = contextmanager(lambda generator: generator)

Values = dict["Step | None", Any]
"""What has been made for a call. Under None is its message."""


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One factory, and the steps that give its arguments."""

    factory: Callable[..., Any]
    scope: Scope
    is_async: bool
    is_generator: bool
    is_lambda: bool  # which may stand for a factory of any kind
    sources: dict[str, "Step | None"]

    @property
    def identity(self) -> Hashable:
        """Equal for steps that would make the same thing."""
        return self.factory, *(step and step.identity for step in self.sources.values())

    def call(self, values: Values) -> tuple[Any, bool]:
        """The factory's result, and whether that is a context manager, as for a generator."""
        result = self.factory(**{name: values[step] for name, step in self.sources.items()})
        if self.is_generator or self.is_lambda:
            if inspect.isasyncgen(result):
                return _async_context(result), True
            if inspect.isgenerator(result) and result.__name__ != "<genexpr>":
                return _as_async(_context(result)), True
        if self.is_generator:  # and was made a context manager by its own decorator
            return result if self.is_async else _as_async(result), True
        return result, False


class Plan:
    """A function's dependencies, each after those that it needs. Making one checks them.

    Attributes:
        overridden: The overrides that apply.
    """

    def __init__(
        self, name: str, needs: Needs, overrides: Mapping[Any, Any], *, has_message: bool
    ) -> None:
        self.overridden: dict[Any, Any] = {}
        self._overrides = overrides
        self._has_message = has_message
        self._steps: dict[Dependency, Step] = {}
        self.sources = self._sources_of(needs, "call", [(None, name)])
        self.steps = list(self._steps.values())

    def _sources_of(
        self, needs: Needs, scope: Scope, path: list[tuple[object, str]]
    ) -> dict[str, Step | None]:
        for name, need in needs.items():
            asker = f"{path[-1][1]} asks for {name!r}"
            if scope == "router" and (need is None or need.scope == "call"):
                raise ArgumentError(f"{asker}, which lasts one call, but has scope='router' itself")
            if need is None and not self._has_message:
                raise ArgumentTypeError(f"{asker}, but a batch has no one message")
        return {name: self._step_for(need, path) if need else None for name, need in needs.items()}

    def _step_for(self, need: Dependency, path: list[tuple[object, str]]) -> Step:
        if need not in self._steps:
            if (factory := self._overrides.get(need.factory, need.factory)) is not need.factory:
                self.overridden[need.factory] = factory
            signature = Signature(factory)
            if any(factory == earlier for earlier, _ in path):
                names = " -> ".join([*(name for _, name in path), signature.name])
                raise ArgumentError(f"dependencies need each other in a circle: {names}")
            needs, inner = signature.needs(signature.parameters or ()), signature.inner
            sources = self._sources_of(needs, need.scope, [*path, (factory, signature.name)])
            yields_async = inspect.isasyncgenfunction(inner)
            is_async = yields_async or any(
                map(inspect.iscoroutinefunction, [inner, signature.target])
            )
            is_generator = yields_async or inspect.isgeneratorfunction(inner)
            is_lambda = getattr(inner, "__name__", "") == "<lambda>"
            self._steps[need] = Step(
                factory, need.scope, is_async, is_generator, is_lambda, sources
            )
        return self._steps[need]


class Caller:
    """Calls a function with its dependencies.

    Args:
        threads: For a plain `def`, how many it may use. None calls it on the event loop.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        plan: Callable[[Mapping[Any, Any]], Plan],
        threads: int | None,
    ) -> None:
        self._func = func
        self._plan = plan
        self._in_thread = None if threads is None else in_threads(_run_to_end, threads)
        self._prepared_for: tuple[RouterScope, dict[Any, Any]] | None = None

    async def prepare(self, scope: RouterScope) -> None:
        """Apply the overrides, and make what lives as long as the router."""
        overrides = dict(scope.overrides)
        plan, shared = self._plan(overrides), Values()
        for step in plan.steps:
            if step.scope == "router":
                shared[step] = await scope.keep(step.identity, partial(_opened, step, shared))
        each_call = [step for step in plan.steps if step.scope == "call"]
        on_loop: set[Step | None] = set()
        for step in reversed(each_call):
            if step.is_async or step in on_loop or self._in_thread is None:
                on_loop |= {step, *step.sources.values()}
        self._on_loop = [step for step in each_call if step in on_loop]
        self._with_function = [step for step in each_call if step not in on_loop]
        self._awaits_clean_up = any(
            (step.is_async and step.is_generator) or step.is_lambda for step in self._on_loop
        )
        self._sources, self._shared = plan.sources, shared
        self._prepared_for = scope, overrides

    async def __call__(self, message: object, *args: object) -> Any:
        scope = current_context().router_scope
        if self._prepared_for != (scope, scope.overrides):
            await self.prepare(scope)
        values, sources, rest = {**self._shared, None: message}, self._sources, self._with_function

        def call() -> Any:
            return self._func(*args, **{name: values[step] for name, step in sources.items()})

        async def call_plain() -> Any:
            result = call()  # A lambda may hide an async function, which must end inside them too.
            return await _on_loop(result) if inspect.isawaitable(result) else result

        if self._in_thread is not None:
            in_thread = partial(
                self._in_thread, partial(_within, rest, values, call_plain, _on_loop)
            )
        run = call if self._in_thread is None else in_thread
        if not self._awaits_clean_up:
            return await _within(self._on_loop, values, run, _awaited)
        with anyio.CancelScope() as clean_up:
            return await _within(self._on_loop, values, run, partial(_with_grace, clean_up))
        await anyio.lowlevel.checkpoint()  # The clean-up ran out of time: be cancelled after all.
        raise TimeoutError("a dependency did not end in time after its call was cancelled")


async def _within(
    steps: Sequence[Step],
    values: Values,
    run: Callable[[], Awaitable[Any]],
    wait: Callable[[Any], Awaitable[Any]],
) -> Any:
    """The result of `run`, inside the steps. What is async in them is awaited through `wait`."""
    for done, step in enumerate(steps, 1):
        made, is_context = step.call(values)
        if not is_context:
            values[step] = await wait(made) if step.is_async or inspect.iscoroutine(made) else made
            continue
        waiter = _awaited if isinstance(made, _as_async) else wait
        values[step] = await waiter(made.__aenter__())
        try:
            result = await _within(steps[done:], values, run, wait)
        except BaseException as error:
            # Its answer is ignored: if a generator could swallow this, the message would be acked.
            await waiter(made.__aexit__(type(error), error, error.__traceback__))
            raise
        await waiter(made.__aexit__(None, None, None))
        return result
    return await run()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


async def _on_loop(result: Awaitable[Any]) -> Any:
    """In a thread, for what a plain factory turns out to hide."""
    return anyio.from_thread.run(_awaited, result)


async def _with_grace(clean_up: anyio.CancelScope, part: Any) -> Any:
    """Await a part of a factory. If the call is cancelled, it goes on unhindered for a second.

    Otherwise every `await` in its `finally` would be cancelled too.
    """

    def shield_if_cancelled() -> None:
        if not clean_up.cancel_called:
            clean_up.shield = False  # or it would hide the answer
            clean_up.shield = is_cancelled()
            limit = anyio.current_time() + _CLEAN_UP_GRACE
            clean_up.deadline = min(clean_up.deadline, limit) if clean_up.shield else math.inf

    def run(step: Callable[[object], object], value: object) -> object:
        shield_if_cancelled()
        awaited = step(value)
        if clean_up.shield:  # It may have been for a timeout of the factory's own, now left.
            shield_if_cancelled()
        return awaited

    if sys.exception() is not None:  # The function has ended with the cancellation itself.
        shield_if_cancelled()
    call = part if inspect.iscoroutine(part) else _awaited(part)
    try:
        try:
            awaited = call.send(None)
        except StopIteration as returned:
            return returned.value
        return await stepped(call, run, awaited)
    finally:
        if clean_up.shield:
            shield_if_cancelled()
            clean_up.shield = False


class _as_async(AbstractAsyncContextManager[Any]):  # noqa: N801
    def __init__(self, plain: Any) -> None:
        self._plain = plain

    async def __aenter__(self) -> Any:
        return self._plain.__enter__()

    async def __aexit__(self, *exc_info: Any) -> Any:
        return self._plain.__exit__(*exc_info)


@asynccontextmanager
async def _opened(step: Step, values: Values) -> AsyncIterator[Any]:
    made, is_context = step.call(values)
    if is_context:
        async with made as value:
            yield value
    else:
        yield await made if step.is_async or inspect.iscoroutine(made) else made


def _run_to_end(function: Callable[[], Any]) -> Any:
    """Run a coroutine that never suspends."""
    try:
        function().send(None)
    except StopIteration as returned:
        return returned.value
