"""Giving each event to the functions that take it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from copy import copy
from typing import Any, Literal
from weakref import WeakKeyDictionary

from headrace._calling.function import Function, as_handler
from headrace._calling.payloads import NAMELESS
from headrace._context import Context, HandlerFunc, current_context, running_function
from headrace._errors import ArgumentError, ArgumentTypeError, Reject
from headrace._events import add_events, name_in
from headrace._message import Message

_Routes = dict[str, list[tuple[str, HandlerFunc]]]


def by_type(
    *funcs: Callable[..., Any], unknown: Literal["skip", "reject"] = "skip"
) -> Callable[[Message], Awaitable[Sequence[Message]]]:
    """A handler function that gives each event to every one of `funcs` that takes it, in order.

    They share one group, so a key's order holds across types. If one fails, all are called again.
    Each has its own inbox records and output uuids, which go by its name.

    A job's result is that of its function, or the list of them if it has several. A job that no
    function takes fails.

    Args:
        funcs: Handler functions that each take an event class, or a union of them.
        unknown: What becomes of an event that none takes: it is acked and counted, or rejected.
    """
    if unknown not in ("skip", "reject"):
        raise ArgumentError(f"unknown must be 'skip' or 'reject', not {unknown!r}")
    if not funcs:
        raise ArgumentError("by_type needs at least one function")
    return _ByType([Function(func) for func in funcs], unknown)


class _ByType:
    def __init__(self, functions: list[Function], unknown: str) -> None:
        self.handler_functions = functions
        self._unknown = unknown
        self._routes: WeakKeyDictionary[Context, _Routes] = WeakKeyDictionary()
        self._calls: WeakKeyDictionary[Context, dict[Function, Any]] = WeakKeyDictionary()
        self._events: dict[str, Any] = {}
        for function in functions:
            if not function.events:
                raise ArgumentTypeError(
                    f"by_type cannot tell what to give {function.name}: annotate its first "
                    "parameter with an @event class, or a union of them"
                )
            add_events(self._events, *function.events.values())

    async def __call__(self, message: Message) -> Sequence[Message]:
        context = current_context()
        if (routes := self._routes.get(context)) is None:
            routes = self._routes[context] = self._routes_in(context)
        name = self._checked(name_in(message.metadata), self._unknown == "reject")
        if name not in routes:
            context.skip_event(message, name)
        outputs: list[Message] = []
        for function, handle in routes.get(name, ()):
            running_function.set(function)
            outputs += await handle(message)
        message._marks = 0  # Each function has been checked by itself.
        return outputs

    async def _call_with(self, second: Any, message: Message) -> list[Message]:
        """Call the functions with JSON and `second`. Each payload is a result, as JSON."""
        if (calls := self._calls.get(context := current_context())) is None:
            calls = {each: each.caller(context.concurrency) for each in self.handler_functions}
            self._calls[context] = calls
        event, results = self._checked(name_in(message.metadata), rejects=True), []
        for name, function in self._named():
            if event in function.events:
                running_function.set(name)
                result = await calls[function](function.decode(message), second, message)
                results.append(Message(function.encode(result)))
        return results

    def _checked(self, name: str | None, rejects: bool) -> str:
        if not name and len(self._events) > 1:
            raise Reject(NAMELESS)
        if name and rejects and name not in self._events:
            raise Reject(f"no function takes the event {name[:200]!r}")
        return name or next(iter(self._events))

    def _named(self) -> Iterator[tuple[str, Function]]:
        names = [function.name for function in self.handler_functions]
        for index, function in enumerate(self.handler_functions):
            yield f"{function.name}{'+' * names[:index].count(function.name)}", function

    def _routes_in(self, context: Context) -> _Routes:
        routes: _Routes = {name: [] for name in self._events}
        for name, function in self._named():
            own = copy(context)
            own.identity += f"\0{name}"
            handle = as_handler(function, own)
            for event in function.events:
                routes[event].append((name, handle))
        return routes
