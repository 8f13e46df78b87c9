"""The argument binder: what a user's function asks for, and how each parameter is filled.

Plain handlers, batches, worker processes and jobs all call their functions through it. Everything
is worked out once, when the function is added, so that a mistake shows before the first message.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, get_args, get_origin

import anyio.lowlevel

from headrace import _json
from headrace._call import call_failed, running_message
from headrace._calling.coding import Decoder, encode_outputs, name_event, put_off_in_outage
from headrace._calling.dependencies import Caller, Plan
from headrace._calling.payloads import Reader, json_reader_for, outputs_of, reader_for
from headrace._calling.signature import POSITIONAL, Needs, Parameter, Signature
from headrace._calling.threads import in_threads
from headrace._calling.wrapping import wrapped
from headrace._context import Context, HandlerFunc, current_context
from headrace._engine.held import Held
from headrace._errors import (
    AlreadyHandled,
    ArgumentError,
    ArgumentTypeError,
    Reject,
)
from headrace._events import name_in, taken_by
from headrace._message import Message
from headrace._tasks import as_failure, is_cancelled


class Function:
    """A user's function, plain or async, whose parameters can be filled from a message.

    A handler function that calls others lists them, as these, in its `handler_functions`.

    Args:
        func: The function.
        reads: What its first parameter gets. "payload" is a handler's: the message, bytes, text or
            decoded JSON, as annotated. "batch" is a list of those, and "json" is always decoded.
        second: The type of what it may ask for as its second parameter. A class with the attribute
            `handler_argument` can be asked for there too, so that a wrapper takes such a function.

    Attributes:
        name: For messages.
        is_async: Whether it runs on the event loop, and not in a thread.
        reads: As it was given.
        takes: The type of its first parameter, or for a batch of each element.
        events: By name, the event classes that `takes` is a union of, if it is.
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
        self._signature = signature = Signature(func)
        self.name = signature.name
        self.is_async = inspect.iscoroutinefunction(target := signature.target)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ArgumentTypeError(f"{self.name} is a generator: return a list of messages")
        self.reads = reads
        self._is_batch = reads == "batch"
        self._runs_here = True
        self._foreign_second: type | None = None
        kind, self._takes_second, self._needs = self._read_parameters(second)
        self._plan({})
        self.takes: Any = self._element_of(kind) if self._is_batch else kind
        self.events: Mapping[str, Any] = taken_by(self.takes)
        self._wraps: list[Function] = getattr(func, "__dict__", {}).get("handler_functions", [])
        self._reads_json = False
        if reads == "json":
            self._read_json()
            self._reader  # noqa: B018  No codec applies, so a wrong type can be refused now.

    def returns(self) -> Any:
        """The return annotation, or `Any` if there is none that can be resolved."""
        return self._returns

    def takers_of(self, message: Message) -> "list[Function]":
        """The users' functions that get the message: of several, those that take its event."""
        functions, name = functions_in(self), name_in(message.metadata)
        return [each for each in functions if len(functions) == 1 or name in each.events]

    def decode(self, message: Message) -> Any:
        """The first argument, or for a batch one element of it. Raises `Reject`."""
        return message if self._reader is None else self._reader(message)

    async def read(self, message: Message) -> Any:
        """As `decode`, through the running handler's codec if it has one."""
        context = current_context()
        if context.codec is None or self._decoder is None:
            return self.decode(message)
        decoding = self._decoder.decode(message, context.codec, context.topic)
        return await put_off_in_outage(decoding, message)

    def encode(self, result: object) -> bytes:
        """What a function that reads "json" has returned, as JSON. Raises `Reject`."""
        try:
            if self._wraps and isinstance(result, Message):  # A worker process has encoded it.
                return result.payload
            if self._wraps and isinstance(result, list) and Message in map(type, result):
                values = [output.json() for output in result]
                result = values[0] if len(values) == 1 else values
            return _json.encode(result)
        except (ArgumentError, ArgumentTypeError) as error:
            raise Reject(f"the result cannot be stored: {error}") from None

    def caller(self, threads: int) -> Callable[[Any, Any, Message | None], Awaitable[Any]]:
        """Takes both arguments and the message, and calls the function with what it asks for.

        A plain `def` gets `threads`. Dependencies are those of the handler in which it is called.
        """
        if self._reads_json and (remote := getattr(self.func, "_call_with", None)):
            return lambda _, second, message: remote(second, message)
        call = self._plain_caller(threads)
        return call if self._wraps else wrapped(call, in_thread=False)

    def _plain_caller(self, threads: int) -> Callable[[Any, Any, Message | None], Awaitable[Any]]:
        call = self.func if self.is_async else in_threads(self.func, threads)
        if not self._needs:
            if self._takes_second:
                return lambda first, second, _: call(first, second)
            return lambda first, _second, _: call(first)
        caller = self._caller(call, threads)
        if self._takes_second:
            return lambda first, second, message: caller(message, first, second)
        return lambda first, _, message: caller(message, first)

    def _read_json(self) -> None:
        self._reads_json = True
        vars(self).pop("_reader", None)
        for inner in self._wraps:
            inner._read_json()

    @cached_property
    def _returns(self) -> Any:
        return self._signature.returns()

    @cached_property
    def _reader(self) -> Reader | None:
        """Made when it is added, since with a codec it may take a type that JSON cannot hold."""
        if self._reads_json and not self._wraps:
            return json_reader_for(Any if self.takes is Message else self.takes)
        return reader_for(self.takes)

    @cached_property
    def _decoder(self) -> Decoder | None:
        """What reads through a codec. None for what no codec applies to."""
        return None if self._reads_json or self.takes in (Message, bytes) else Decoder(self.takes)

    def _caller(self, call: Callable[..., Any], threads: int) -> Caller:
        # A plain decorator may hide an async function, which must be awaited inside them all.
        if self.is_async or inspect.iscoroutinefunction(self._signature.inner):
            return Caller(call, self._plan, None)
        return Caller(self.func, self._plan, threads)

    async def _prepare(self, context: Context) -> None:
        """Check the overrides and make what the router keeps, so that a fault fails the start."""
        if self._needs and self._runs_here:
            await self._caller(self.func, 1).prepare(context.router_scope)

    def _plan(self, overrides: Mapping[Any, Any]) -> Plan:
        return Plan(self.name, self._needs, overrides, has_message=not self._is_batch)

    def _skips(self, message: Message) -> bool:
        """Whether the message is an event that it does not take. If so, that is counted."""
        name = name_in(message.metadata) if self.events and not self._reads_json else None
        if skips := bool(name) and name not in self.events:
            current_context().skip_event(message, name or "")
        return skips

    def _element_of(self, kind: Any) -> Any:
        if not self._takes_second:
            if kind in (Message, list):
                return Message
            if get_origin(kind) in (list, Sequence):
                return get_args(kind)[0]
        raise ArgumentTypeError(
            f"{self.name} must take one parameter, a list such as list[Order] or list[Message]"
        )

    def _read_parameters(self, second: type) -> tuple[Any, bool, Needs]:
        signature = self._signature
        if (parameters := signature.parameters) is None:
            return Message, False, {}
        if (
            not parameters
            or parameters[0].kind not in (*POSITIONAL, Parameter.VAR_POSITIONAL)
            or signature.dependency_of(parameters[0])
        ):
            raise ArgumentTypeError(
                f"{self.name} must take the message, or its decoded payload, as its first "
                "positional parameter"
            )
        first, *others = parameters
        takes_second = False
        if others and others[0].kind in POSITIONAL and signature.accepts(first, second):
            if hasattr(asked := signature.annotation(others[0]), "handler_argument"):
                second = self._foreign_second = asked
            takes_second = asked in (second, second | None)
        advice = f". If it is the second, you may annotate it as {second.__name__}"
        needs = signature.needs(others[takes_second:], advice)
        takes = signature.annotation(first)
        return Message if takes is first.empty else takes, takes_second, needs


def functions_in(function: Function) -> list[Function]:
    """The users' functions behind a handler's function: those that it calls, or else itself."""
    return list(function._wraps or [function])


def check_arguments(function: Function) -> None:
    """Refuse a handler's function that asks for what only a feature, such as jobs, can give."""
    for each in functions_in(function):
        if each._foreign_second and not each._reads_json:
            raise ArgumentTypeError(
                f"{each.name} takes a {each._foreign_second.__name__}, which a handler cannot give"
            )


def as_handler(function: Function, context: Context) -> HandlerFunc:
    """Decode, call, and turn the result into messages."""
    call, codec = function.caller(context.concurrency), context.codec
    read = function._reader if codec is None else None
    skips = function._skips if function.events else None
    events: dict[str, Any] = {}
    for each in functions_in(function):
        if codec is not None and each._decoder is not None:
            each._decoder.check(codec)
            events |= each.events

    async def handle(message: Message) -> Sequence[Message]:
        held: Held | None = message._delivery  # type: ignore[assignment]
        if held is not None and held.unsent:
            return ()
        if events:
            await name_event(message, context, events)
        if skips is not None and skips(message):
            return ()
        message._marks, message._step_names = 0, ()
        running_message.set(message)
        try:
            if codec is not None:
                result = await call(await function.read(message), message, message)
            else:
                result = await call(message if read is None else read(message), message, message)
        except (Exception, SystemExit) as error:
            if not await _means_handled(error, message, context):
                raise as_failure(error)  # noqa: B904  It is that error, or has it as its cause.
            result = None
        if result is None:
            outputs: Sequence[Message] = ()
        elif codec is None:
            outputs = outputs_of(result, message, context)
        else:
            outputs = await encode_outputs(result, message, context)
        if outputs and message._marks:
            raise Reject(
                "the function marked its message as handled and returned a result, which a crash "
                "would lose: give the result to publish_in, in the same transaction"
            )
        if held is not None:
            held.returned = not held.is_skipped
        return outputs

    return handle


async def _means_handled(error: BaseException, message: Message, context: Context) -> bool:
    """Note that the function has raised, and return whether that is only the inbox's verdict."""
    call_failed.set(True)
    if message._delivery is not None:
        message._delivery.returned = False  # Under `by_type`, an earlier function may have.
    if is_cancelled() and (message.withdrawn or context.overdue.passed):
        # Middleware must see the cancellation: it could hide an error, and so ack.
        context.log.warning("a cancelled call failed in its clean-up", error)
        await anyio.lowlevel.checkpoint()
    # A record of a batch's other input, or one that this call made, says nothing of it.
    return isinstance(error, AlreadyHandled) and error.message is message and message._marks == 1
