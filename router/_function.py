"""From a user's function, typed or plain, to a `HandlerFunc`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, get_type_hints

from headrace import _json
from headrace._context import HandlerFunc
from headrace._errors import ArgumentTypeError, HeadraceError, Reject
from headrace._message import Message
from headrace._threads import in_threads
from headrace._uuids import derived_uuid

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Function:
    """A function whose signature has been checked.

    Attributes:
        takes: The annotation of its first parameter.
        takes_message: Whether a second parameter asks for the message.
    """

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise ArgumentTypeError(f"a handler needs a function, not {type(func).__name__}")
        self.func = func
        target = _target_of(func)
        self.name: str = getattr(target, "__qualname__", repr(target))
        self.is_async = inspect.iscoroutinefunction(target)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ArgumentTypeError(f"{self.name} is a generator: return a list of messages")
        self._namespace = getattr(inspect.unwrap(target), "__globals__", {})
        self.takes, self.takes_message = self._read_signature()
        self._decode = reader_for(self.takes)

    def as_handler(self, identity: str, concurrency: int) -> HandlerFunc:
        """Decode, call, and turn the result into addressed messages."""
        call = self.func if self.is_async else in_threads(self.func, concurrency)
        decode, takes_message = self._decode, self.takes_message

        async def handle(message: Message) -> Sequence[Message]:
            argument = message if decode is None else decode(message)
            result = await (call(argument, message) if takes_message else call(argument))
            return () if result is None else stamped(as_outputs(result), message, identity)

        return handle

    def _read_signature(self) -> tuple[Any, bool]:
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
        takes_message = False
        if others and others[0].kind in _POSITIONAL:
            takes_message = self._annotation(others[0]) in (Message, Message | None)
        for extra in others[takes_message:]:
            if extra.default is extra.empty and extra.kind not in _VARIADIC:
                raise ArgumentTypeError(
                    f"{self.name} has a parameter {extra.name!r} that the router cannot fill: "
                    "give it a default, bind it with functools.partial, or, if it is the second, "
                    "annotate it as Message"
                )
        takes = self._annotation(first)
        return Message if takes is first.empty else takes, takes_message

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        # One at a time: the function's other annotations may exist only for type checkers.
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, self._namespace, include_extras=True)["it"]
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


def reader_for(kind: Any) -> Callable[[Message], Any] | None:
    """What turns a message into a `kind`; None if that is the message itself."""
    if kind is Message:
        return None
    if kind is bytes:
        return attrgetter("payload")
    if kind is str:
        return lambda message: message.payload.decode("utf-8", "surrogateescape")
    decode = _json.decoder_for(kind)
    return lambda message: decode(message.payload)


def as_outputs(result: object) -> Sequence[Message]:
    """The messages that a function's result stands for."""
    if result is None:
        return ()
    if isinstance(result, Message):
        return (result,)
    if isinstance(result, list | tuple) and all(isinstance(item, Message) for item in result):
        return result
    try:
        if isinstance(result, bytes | str):
            return (Message(result),)
        return (Message(_json.encode(result)),)
    except HeadraceError as error:
        raise Reject(f"the function's result cannot be published: {error}") from None


def stamped(outputs: Sequence[Message], source: Message, identity: str) -> list[Message]:
    """The outputs, with the source's key and a repeatable uuid where they have none."""
    result = list(outputs)
    for index, output in enumerate(result):
        if output._uuid is None or (output.key is None and source.key is not None):
            uuid = output._uuid or derived_uuid(f"{identity}\0{source.uuid}\0{index}")
            # A copy, since the function may return the same object from every call.
            output = result[index] = output._copy_as(uuid)
            if output.key is None:
                output.key = source.key
    return result
