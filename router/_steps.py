"""Durable steps: parts of a call that a later attempt does not repeat.

A message's results lie in one space of the router's store. Its first step in this process reads
them all, and each new result is one write, which never replaces a stored one.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast, overload

import anyio
import anyio.from_thread

from headrace import _json
from headrace._calling.signature import Signature
from headrace._calling.threads import in_threads
from headrace._checks import check_callable, check_duration, check_name
from headrace._context import Context, current_context, running_function
from headrace._engine.held import Held
from headrace._errors import ArgumentError, BrokerError, HeadraceError, LifecycleError, Reject
from headrace._loops import wait_on_shared_loop
from headrace._message import current_message
from headrace._uuids import derived_uuid
from headrace.backend import Change, Store, in_chunks, retry

P = ParamSpec("P")
T = TypeVar("T")

_KEPT_FOR = timedelta(days=30)
_LONGEST_NAME = 200
_LARGEST_RESULT = 8 * 1024 * 1024
_MOST_THREADS = 1000
_WRITE_GRACE = 2.0  # for a result that has been paid for, when its call is cancelled


class Steps:
    """The stored results of the steps of one message or job.

    Args:
        store: Where they are kept.
        owner: Names the message or the job, alike in every process.
        ttl: How long a result lasts, unless they are forgotten first.
    """

    def __init__(self, store: Store, owner: str, ttl: float | timedelta = _KEPT_FOR) -> None:
        self._store = store
        self._space = f"headrace:steps:v1:{derived_uuid(owner)}"
        self._ttl = check_duration("ttl", ttl)
        self._known: dict[str, bytes] | None = None
        self._unstored: dict[str, bytes] = {}  # results whose writes have yet to end
        self._ends_with_message = False

    async def results(self) -> dict[str, bytes]:
        """Each finished step's result as JSON, by its name."""
        return (await self._store.read_records(self._space)).values

    async def forget(self) -> None:
        """Delete the results."""
        if names := list(await self.results() if self._known is None else self._known):
            await self._store.write_records(self._space, Change(delete=names))

    async def keep_for(self, ttl: float | timedelta) -> None:
        """Have the results last for so long from now."""
        results = await self.results() if self._known is None else self._known
        await self._put(results, check_duration("ttl", ttl))

    async def copy_from(self, other: "Steps") -> None:
        """Take over another's results, so that those steps are not repeated here."""
        await self._put(await other.results(), self._ttl)

    async def _put(self, results: dict[str, bytes], ttl: float) -> None:
        for some in in_chunks(list(results.items()), lambda each: len(each[1]) / _LARGEST_RESULT):
            await self._store.write_records(self._space, Change(put=dict(some), ttl=ttl))

    async def _find(self, name: str) -> bytes | None:
        if self._known is None:
            results = await retry(self.results, _log_outage)
            self._known = results | (self._known or {})  # A step beside this one may have ended.
        if name in self._unstored:  # An earlier attempt was cancelled while the store was down.
            return await self._keep(name, self._unstored[name])
        return self._known.get(name)

    async def _keep(self, name: str, result: bytes) -> bytes:
        """Store the result, and return it. If another member was first, return that one."""
        assert self._known is not None
        self._known[name] = self._unstored[name] = result
        change = Change(expect={name: None}, put={name: result}, ttl=self._ttl)
        write = partial(self._store.write_records, self._space, change)
        is_first = None
        with anyio.move_on_after(_WRITE_GRACE, shield=True):
            is_first = await retry(write, _log_outage)
        if is_first is None:
            is_first = await retry(write, _log_outage)
        if not is_first:
            self._known |= await retry(self.results, _log_outage)
        self._unstored.pop(name, None)
        return self._known[name]

    async def _committed(self) -> None:
        if self._ends_with_message:
            with suppress(BrokerError):  # They expire.
                await self.forget()


class _Step:
    """Calls a function once for the running message or job, and stores its result.

    Any later attempt, on any replica, gets that result without the call. It is decoded as the
    function's return annotation says, in the first attempt too. A step that raises stores nothing,
    and a crash inside one repeats it.

    Each step costs one write, and a message's first step also one read. If two replicas run the
    same step, both get the result that was stored first.
    """

    @overload
    async def __call__(
        self, name: str, func: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def __call__(
        self, name: str, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def __call__(
        self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The result of `func(*args, **kwargs)`. A plain `def` runs in a thread."""
        run = _Run(name, func)
        if (stored := await run.steps._find(run.key)) is not None:
            return run.replay(stored)
        call = partial(func, *args, **kwargs)
        if run.is_async:
            return await run.await_and_keep(call())
        # The thread stores the result too, since it goes on if this call is cancelled.
        return await _in_thread(run, call)

    @overload
    def sync(
        self, name: str, func: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def sync(self, name: str, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def sync(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The same, for a plain `def` handler."""
        run = _Run(name, func)
        if (stored := wait_on_shared_loop(run.steps._find(run.key))) is not None:
            return run.replay(stored)
        if inspect.isawaitable(result := func(*args, **kwargs)):
            result = anyio.from_thread.run(_awaited, result)
        return run.keep(result)


class _Run:
    """One step in one attempt. Making it checks all that can be checked before the call."""

    def __init__(self, name: str, func: Callable[..., Any]) -> None:
        if len(check_name("a step's name", name)) > _LONGEST_NAME:
            raise ArgumentError(f"a step's name may have at most {_LONGEST_NAME} characters")
        check_callable("a step's function", func)
        if (message := current_message()) is None or message._delivery is None:
            raise LifecycleError(
                f"step {name!r} needs a running message: use it in a handler or a job, but not "
                "under in_batches or in_processes"
            )
        function = running_function.get(None)
        self.name, self.key = name, f"{function}/{name}" if function else name
        if self.key in message._step_names:
            raise ArgumentError(
                f"step {name!r} has run in this attempt already: give each step a name of its "
                'own, such as f"page-{number}"'
            )
        self.steps = _steps_of(cast(Held, message._delivery), current_context())
        signature = Signature(func)
        self.is_async = inspect.iscoroutinefunction(signature.inner)
        self.decode = _json.decoder_for(signature.returns())
        message._step_names += (self.key,)

    def encode(self, result: object) -> bytes:
        try:
            self.decode(encoded := _json.encode(result))
            if len(encoded) > _LARGEST_RESULT:
                raise ArgumentError(f"it has {len(encoded):,} bytes, and at most 8 MiB fit")
        except HeadraceError as error:
            raise Reject(f"the result of step {self.name!r} cannot be stored: {error}") from None
        return encoded

    def replay(self, stored: bytes) -> Any:
        try:
            return self.decode(stored)
        except HeadraceError as error:
            raise Reject(
                f"the stored result of step {self.name!r} does not fit its function's return "
                f"annotation ({error}): to run the step again, give it a new name"
            ) from None

    async def await_and_keep(self, result: Awaitable[object]) -> Any:
        return self.decode(await self.steps._keep(self.key, self.encode(await result)))

    def keep(self, result: object) -> Any:
        """In a thread."""
        return self.decode(wait_on_shared_loop(self.steps._keep(self.key, self.encode(result))))

    def call_and_keep(self, call: Callable[[], Any]) -> Any:
        """In a thread. What a lambda leaves to be awaited goes to the caller, who may cancel it."""
        if inspect.isawaitable(result := call()):
            return self.await_and_keep(result)
        return self.keep(result)


def _steps_of(held: Held, context: Context) -> Steps:
    if held.steps is None and context.steps_for is not None:
        held.steps = context.steps_for(held.fetched)
    elif held.steps is None:
        # Every private reader handles the message for itself.
        reader = context.group or context.private_id
        steps = Steps(
            context.find_store("step()"), f"{reader}\0{context.topic}\0{held.fetched.uuid}"
        )
        steps._ends_with_message, held.steps = True, steps
    return cast(Steps, held.steps)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _log_outage(error: BrokerError, _failures: int) -> None:
    current_context().log.warning("a step is waiting for its store", error=str(error))


_in_thread = in_threads(_Run.call_and_keep, _MOST_THREADS)

step = _Step()
