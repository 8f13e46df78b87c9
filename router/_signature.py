"""Reading what a user's function asks for."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from headrace._errors import ArgumentTypeError
from headrace._message import Message
from headrace._threads import in_threads

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Signature:
    """A function that a router is able to call.

    Attributes:
        takes: The annotation of its first parameter; `Message` if there is none.
        takes_second: Whether it has a second parameter, annotated as `second`.
    """

    def __init__(self, func: Callable[..., Any], second: type = Message) -> None:
        if not callable(func):
            raise ArgumentTypeError(f"a handler needs a function, not {type(func).__name__}")
        self.func = func
        target = _target_of(func)
        self.name: str = getattr(target, "__qualname__", repr(target))
        self.is_async = inspect.iscoroutinefunction(target)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ArgumentTypeError(f"{self.name} is a generator: return a list of messages")
        self._namespace = getattr(inspect.unwrap(target), "__globals__", {})
        self.takes, self.takes_second = self._read_parameters(second)

    def returns(self) -> Any:
        """The return annotation, or `Any` if there is none that can be resolved."""
        try:
            annotation = inspect.signature(self.func).return_annotation
            return Any if annotation is inspect.Signature.empty else self._resolve(annotation)
        except (NameError, ValueError):
            return Any

    def as_async(self, threads: int) -> Callable[..., Awaitable[Any]]:
        """The function itself, or if it is a plain `def`, one that runs it in a thread."""
        return self.func if self.is_async else in_threads(self.func, threads)

    def _read_parameters(self, second: type) -> tuple[Any, bool]:
        try:
            parameters = list(inspect.signature(self.func).parameters.values())
        except ValueError:  # Some built-ins have none to read.
            return Message, False
        if not parameters or parameters[0].kind not in (*_POSITIONAL, _VARIADIC[0]):
            raise ArgumentTypeError(
                f"{self.name} must take the message, or its decoded payload, as its first "
                "positional parameter"
            )
        first, *others = parameters
        takes_second = False
        if others and others[0].kind in _POSITIONAL:
            takes_second = self._annotation(others[0]) in (second, second | None)
        for extra in others[takes_second:]:
            if extra.default is extra.empty and extra.kind not in _VARIADIC:
                raise ArgumentTypeError(
                    f"{self.name} has a parameter {extra.name!r} that the router cannot fill: "
                    "give it a default, bind it with functools.partial, or, if it is the second, "
                    f"annotate it as {second.__name__}"
                )
        takes = self._annotation(first)
        return Message if takes is first.empty else takes, takes_second

    def _resolve(self, annotation: object) -> Any:
        # One at a time: the function's other annotations may exist only for type checkers.
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, self._namespace, include_extras=True)["it"]

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        try:
            return self._resolve(parameter.annotation)
        except NameError as error:
            if parameter.annotation == "Message":
                return Message
            if parameter.default is not parameter.empty:
                return parameter.empty
            raise ArgumentTypeError(
                f"the annotation of {parameter.name!r} in {self.name} cannot be resolved "
                f"({error}): define or import that type at the top of its module"
            ) from None


def _target_of(func: Any) -> Any:
    """The function that runs when `func` is called."""
    while isinstance(func, partial):
        func = func.func
    return func if inspect.isroutine(func) or inspect.iscoroutinefunction(func) else func.__call__
