"""The argument binder: what a user's function asks for, and how each parameter is filled.

Plain handlers, batches, worker processes and jobs all call their functions through it. Everything
is worked out once, when the function is added, so that a mistake shows before the first message.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

import anyio.lowlevel

from headrace._calling.codec import Reader, json_reader_for, outputs_of, reader_for
from headrace._calling.threads import in_threads
from headrace._context import Context, HandlerFunc
from headrace._errors import AlreadyHandled, ArgumentTypeError, Reject
from headrace._message import Message
from headrace._tasks import is_cancelled

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Function:
    """A user's function, plain or async, whose parameters can be filled from a message.

    Args:
        func: The function.
        reads: What its first parameter gets. "payload" is a handler's: the message, bytes, text or
            decoded JSON, as annotated. "batch" is a list of those, and "json" is always decoded.
        second: The type of what it may ask for as its second parameter.

    Attributes:
        name: For messages.
        is_async: Whether it runs on the event loop, and not in a thread.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        reads: Literal["payload", "batch", "json"] = "payload",
        second: type = Message,
    ) -> None:
        if not callable(func):
            raise ArgumentTypeError(f"a handler needs a function, not {type(func).__name__}")
        self.func = func
        target = _target_of(func)
        self.name: str = getattr(target, "__qualname__", repr(target))
        self.is_async = inspect.iscoroutinefunction(target)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ArgumentTypeError(f"{self.name} is a generator: return a list of messages")
        self._namespace = getattr(inspect.unwrap(target), "__globals__", {})
        kind, self._takes_second = self._read_parameters(second)
        self._reader: Reader | None
        if reads == "json":
            self._reader = json_reader_for(Any if kind is Message else kind)
        else:
            self._reader = reader_for(self._element_of(kind) if reads == "batch" else kind)

    def returns(self) -> Any:
        """The return annotation, or `Any` if there is none that can be resolved."""
        try:
            annotation = inspect.signature(self.func).return_annotation
            return Any if annotation is inspect.Signature.empty else self._resolve(annotation)
        except (NameError, ValueError):
            return Any

    def decode(self, message: Message) -> Any:
        """The first argument, or for a batch one element of it. Raises `Reject`."""
        return message if self._reader is None else self._reader(message)

    def caller(self, threads: int) -> Callable[[Any, Any], Awaitable[Any]]:
        """Takes both arguments, and passes on those asked for. A plain `def` gets `threads`."""
        call = self.func if self.is_async else in_threads(self.func, threads)
        return call if self._takes_second else lambda first, _: call(first)

    def _element_of(self, kind: Any) -> Any:
        if not self._takes_second:
            if kind in (Message, list):
                return Message
            if get_origin(kind) in (list, Sequence):
                return get_args(kind)[0]
        raise ArgumentTypeError(
            f"{self.name} must take one parameter, a list such as list[Order] or list[Message]"
        )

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


def as_handler(function: Function, context: Context) -> HandlerFunc:
    """Decode, call, and turn the result into messages."""
    call, read = function.caller(context.concurrency), function._reader

    async def handle(message: Message) -> Sequence[Message]:
        message._marks = 0
        try:
            result = await call(message if read is None else read(message), message)
        except Exception as error:
            if is_cancelled() and (message.withdrawn or context.overdue.passed):
                # Middleware must see the cancellation: it could hide an error, and so ack.
                context.log.warning("a cancelled call failed in its clean-up", error)
                await anyio.lowlevel.checkpoint()
            # A record of a batch's other input, or one that this call made, says nothing of it.
            is_ours = isinstance(error, AlreadyHandled) and error.message is message
            if is_ours and message._marks == 1:
                return ()
            raise
        if result is None:
            return ()
        if (outputs := outputs_of(result, message, context)) and message._marks:
            raise Reject(
                "the function marked its message as handled and returned a result, which a crash "
                "would lose: give the result to publish_in, in the same transaction"
            )
        return outputs

    return handle


def _target_of(func: Any) -> Any:
    """The function that runs when `func` is called."""
    while isinstance(func, partial):
        func = func.func
    return func if inspect.isroutine(func) or inspect.iscoroutinefunction(func) else func.__call__
