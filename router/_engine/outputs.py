"""Publishing what functions return, and settling each input by what became of its outputs."""

from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from itertools import groupby
from time import monotonic
from typing import cast

from headrace._context import Context
from headrace._engine.flow import Flow
from headrace._engine.held import Held
from headrace._engine.tasks import Tasks
from headrace._errors import HeadraceError, RetryLater, Undeliverable
from headrace._message import Message, check_storable, size_of
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import DelaysMessages, PartitionsTopics
from headrace.backend._batching import Batcher
from headrace.backend._contract import PublishError, is_hopeless

_SMALL_OUTPUTS = 4096  # bytes for each input that an error may keep alive

_Runs = Sequence[tuple[str, list[Message]]]


class Result:
    """One input's outputs, as runs of messages for one topic each. The runs go out in order.

    Attributes:
        topic: Where the present run goes.
        messages: What is left of the present run.
        later: The runs after it.
        is_partial: Whether some of the input's outputs are stored.
    """

    __slots__ = ("source", "size", "topic", "messages", "later", "is_partial")

    def __init__(
        self, source: Message, size: int, topic: str, messages: list[Message], later: _Runs = ()
    ) -> None:
        self.source = source
        self.size = size
        self.topic = topic
        self.messages = messages
        self.later = later
        self.is_partial = False


class Outputs:
    """Takes outputs off the workers' hands.

    A publisher that merges gets one call at a time for each topic, or for each of its partitions,
    with all that has gathered meanwhile. Any other gets a call for each input, concurrently.
    """

    def __init__(self, flow: Flow, context: Context) -> None:
        publisher: object = context.publisher
        self._flow = flow
        self._context = context
        self._merges = getattr(publisher, "merges_publishes", False)
        self._can_delay = isinstance(publisher, DelaysMessages)
        self._partitioned = publisher if isinstance(publisher, PartitionsTopics) else None
        self._tasks = Tasks()
        self._batcher: Batcher[Hashable, Result] = Batcher(self._publish, self._tasks.start)
        self._unsettled: set[Message] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Publish during the block. Leaving it waits for all that was put."""
        try:
            async with self._tasks.running():
                yield
        finally:
            for source in self._unsettled:  # A close ran out of time.
                self._flow.settle(source, None if source._acked else RetryLater(0))

    def put(self, source: Message, outputs: Sequence[Message]) -> None:
        """Publish the outputs, or what an earlier attempt left unsent, and settle `source`."""
        held: Held = source._delivery  # type: ignore[assignment]
        if source._acked is False or (source._acked is None and not held.unacked):
            self._flow.settle(source)  # It will be handled again.
            return
        if isinstance(unsent := held.unsent, Result):
            if held.poisoned:
                self._flow.settle(source)
            else:
                held.unsent, unsent.source = None, source
                self._send(unsent, 0)
            return
        try:
            result = self._addressed(source, outputs)
        except Undeliverable as error:
            self._fail(source, error)
        else:
            self._send(result, result.size)

    def _send(self, result: Result, uncounted: int) -> None:
        self._flow.window.count_outputs(1, uncounted)
        self._unsettled.add(result.source)
        self._dispatch(result)

    def _addressed(self, source: Message, outputs: Sequence[Message]) -> Result:
        if self._context.publisher is None:
            raise Undeliverable(
                "the function returned a result, but the handler has no publisher: return None, "
                "or use add_handler with publish_to"
            )
        try:
            if not isinstance(outputs, (list, tuple)):
                raise Undeliverable("a middleware must return a list of messages")
            check_storable(outputs, self._can_delay)
        except HeadraceError as error:
            raise Undeliverable(f"an output cannot be published: {error}") from None
        messages = self._context.fill_in(outputs, source)
        if len(messages) == 1:  # by far the most common case, and `groupby` is not free
            return Result(source, size_of(messages[0]), self._topic_of(messages[0]), messages)
        runs = [(topic, list(run)) for topic, run in groupby(messages, self._topic_of)]
        return Result(source, sum(map(size_of, messages)), *runs[0], runs[1:])

    def _topic_of(self, output: Message) -> str:
        if topic := output.to or self._context.publish_to:
            return topic
        raise Undeliverable(
            "the function returned a result with nowhere to go: give the handler publish_to, "
            "set the message's `to`, or return None"
        )

    def _dispatch(self, result: Result) -> None:
        if not self._merges:
            self._tasks.start(self._publish, None, [result])
        elif self._partitioned is None:
            self._batcher.add(result.topic, result)
        else:
            partition_of, topic = self._partitioned.partition_of, result.topic
            try:
                if len(result.messages) == 1:  # by far the most common case, and sets are not free
                    parts = partition_of(topic, result.messages[0])
                elif len(parts := frozenset(partition_of(topic, m) for m in result.messages)) == 1:
                    [parts] = parts
            except Exception:  # If it matters, the publish will say what is wrong.
                parts = None
            self._batcher.add((topic, parts), result)

    async def _publish(self, _key: Hashable, results: list[Result]) -> None:
        assert self._context.publisher is not None
        topic = results[0].topic
        messages = [message for result in results for message in result.messages]
        began, error = monotonic(), None
        try:
            with CatchUnexpectedCancel():
                await self._context.publisher.publish(topic, *messages)
        except Exception as failure:
            error = failure
        self._context.tell_observers("published", topic, messages, monotonic() - began, error)
        unsent = _unsent_ids(error, messages)
        stored, failed = [], []
        for result in results:
            if unsent and (rest := [m for m in result.messages if id(m) in unsent]):
                result.is_partial |= len(rest) < len(result.messages)
                result.messages = rest
                failed.append(result)
            elif result.later:
                (result.topic, result.messages), *result.later = result.later
                result.is_partial = True
                self._dispatch(result)
            else:
                stored.append(result)
        self._settle(stored, None)
        if len(failed) > 1 and is_hopeless(error):
            for result in failed:  # It may be one input's fault. Sending each alone shows whose.
                self._tasks.start(self._publish, None, [result])
        elif failed:
            self._settle(failed, error)

    def _settle(self, results: list[Result], error: Exception | None) -> None:
        size = sum([result.size for result in results])
        self._flow.window.count_outputs(-len(results), -size)
        for result in results:
            self._unsettled.discard(result.source)
            if error is None:
                self._flow.settle(result.source)
            else:
                self._keep_unsent(result, error)
                self._fail(result.source, error)
        if size > _SMALL_OUTPUTS * len(results):
            _drop_references(error)
        self._flow.recheck()

    def _keep_unsent(self, result: Result, error: Exception) -> None:
        """Another call could return other outputs, which is of use only if these cannot be sent."""
        held = cast(Held, result.source._delivery)
        if held.unacked and (result.is_partial or not is_hopeless(error)):
            held.unsent = result
            self._flow.window.count_outputs(0, result.size)

    def _fail(self, source: Message, error: Exception) -> None:
        assert source._delivery is not None
        source._delivery.stays = True  # Middleware must see this very error at the next attempt.
        self._flow.settle(source, error)


def _unsent_ids(error: Exception | None, messages: list[Message]) -> set[int]:
    """Which messages were not confirmed: after an error all, unless it names some of ours."""
    ours = set() if error is None else set(map(id, messages))
    named = set(map(id, error.unsent)) if isinstance(error, PublishError) else set()
    return named if named and named <= ours else ours


def _drop_references(error: BaseException | None) -> None:
    """An error is kept as `last_error`, and must not keep outputs that are no longer counted."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        if isinstance(error, PublishError):
            error.unsent = []
        error = error.__cause__ or error.__context__
