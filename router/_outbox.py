"""Publishing what functions return, and settling each input by the fate of its outputs."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import groupby
from time import monotonic

from headrace._context import HandlerContext
from headrace._errors import HeadraceError, PublishError, RetryLater, Undeliverable
from headrace._flow import Flow
from headrace._function import stamped
from headrace._message import Message, check_outgoing
from headrace._tasks import STRAYS_AS_ERRORS, task_group
from headrace.backend import MergesPublishes, Publisher

Run = tuple[str, list[Message]]
OnPublished = Callable[[str, Sequence[Message], float, Exception | None], None]


class Parcel:
    """One input's outputs, as runs of messages for one topic each. The runs go out in order."""

    __slots__ = ("source", "topic", "messages", "later")

    def __init__(self, source: Message, first: Run, *later: Run) -> None:
        self.source = source
        self.topic, self.messages = first
        self.later = later


class Outbox:
    """Takes outputs off the workers' hands.

    A publisher that merges gets one call at a time for each topic, with all that has gathered
    meanwhile. So batches grow with the load, and a lone output waits for no timer.
    """

    def __init__(self, flow: Flow, context: HandlerContext, on_published: OnPublished) -> None:
        self._flow = flow
        self._identity = context.identity
        self._publisher = publisher = context.info.publisher
        self._topic = context.info.publish_topic
        self._merges = isinstance(publisher, MergesPublishes) and publisher.merges_publishes
        self._on_published = on_published
        self._unsettled: set[Message] = set()
        self._gathering: dict[str, list[Parcel]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Publish during the block. Leaving it waits for all that was put."""
        try:
            async with task_group() as self._tasks:
                yield
        finally:
            for source in self._unsettled:  # A close ran out of time.
                self._flow.settle(source, None if source._acked else RetryLater(0))

    def put(self, source: Message, outputs: Sequence[Message]) -> None:
        """Publish the outputs and then settle `source`."""
        if source._acked is False or (source._acked is None and _is_withdrawn(source)):
            self._flow.settle(source)  # It will be handled again, and its outputs made again.
            return
        try:
            parcel = self._pack(source, outputs)
        except Undeliverable as error:
            self._flow.settle(source, error)
        else:
            self._flow.window.unpublished += 1
            self._unsettled.add(source)
            self._dispatch(parcel)

    def _pack(self, source: Message, outputs: Sequence[Message]) -> Parcel:
        if self._publisher is None:
            raise Undeliverable(
                "the function returned a result, but the handler has no publisher: return None, "
                "or use add_handler with publish_to"
            )
        try:
            if not isinstance(outputs, (list, tuple)):
                raise Undeliverable("a middleware must return a list of messages")
            check_outgoing(outputs)
        except HeadraceError as error:
            raise Undeliverable(f"an output cannot be published: {error}") from None
        messages = stamped(outputs, source, self._identity)
        if len(messages) == 1:  # by far the most common case, and `groupby` is not free
            return Parcel(source, (self._topic_of(messages[0]), messages))
        return Parcel(source, *((to, list(run)) for to, run in groupby(messages, self._topic_of)))

    def _topic_of(self, output: Message) -> str:
        if topic := output.to or self._topic:
            return topic
        raise Undeliverable(
            "the function returned a result with nowhere to go: give the handler publish_to, "
            "set the message's `to`, or return None"
        )

    def _dispatch(self, parcel: Parcel) -> None:
        if not self._merges:
            self._tasks.start_soon(self._send, [parcel])
        elif (gathering := self._gathering.get(parcel.topic)) is not None:
            gathering.append(parcel)
        else:
            self._gathering[parcel.topic] = [parcel]
            self._tasks.start_soon(self._send_gathered, parcel.topic)

    async def _send_gathered(self, topic: str) -> None:
        while parcels := self._gathering[topic]:
            self._gathering[topic] = []
            await self._send(parcels)
        del self._gathering[topic]

    async def _send(self, parcels: list[Parcel]) -> None:
        assert self._publisher is not None
        messages = [message for parcel in parcels for message in parcel.messages]
        error = await self._publish(self._publisher, parcels[0].topic, messages)
        if error is None:
            for parcel in parcels:
                self._advance(parcel)
            return
        unsent = _unsent_ids(error, messages)
        failed = []
        for parcel in parcels:
            parcel.messages = [message for message in parcel.messages if id(message) in unsent]
            if parcel.messages:
                failed.append(parcel)
            else:
                self._advance(parcel)
        # A permanent error may be one input's fault. Sending each alone shows whose.
        isolate = len(failed) > 1 and isinstance(error, PublishError) and error.permanent
        for parcel in failed:
            if isolate:
                self._tasks.start_soon(self._send, [parcel])
            else:
                self._settle(parcel, error)

    async def _publish(
        self, publisher: Publisher, topic: str, messages: list[Message]
    ) -> Exception | None:
        began, failure = monotonic(), None
        try:
            with STRAYS_AS_ERRORS:
                await publisher.publish(topic, *messages)
        except Exception as error:
            failure = error
        self._on_published(topic, messages, monotonic() - began, failure)
        return failure

    def _advance(self, parcel: Parcel) -> None:
        if parcel.later:
            self._dispatch(Parcel(parcel.source, *parcel.later))
        else:
            self._settle(parcel, None)

    def _settle(self, parcel: Parcel, error: Exception | None) -> None:
        self._flow.window.unpublished -= 1
        self._unsettled.discard(parcel.source)
        self._flow.changed.ring()
        self._flow.settle(parcel.source, error)


def _is_withdrawn(message: Message) -> bool:
    return message._delivery is not None and not message._delivery.held


def _unsent_ids(error: Exception, messages: list[Message]) -> set[int]:
    """Which messages were not confirmed: all of them, unless the error names some of ours."""
    ours = set(map(id, messages))
    named = set(map(id, error.unsent)) if isinstance(error, PublishError) else set()
    return named if named and named <= ours else ours
