"""Outputs that are stored in one step with their input's ack."""

from collections import defaultdict
from time import monotonic

from headrace._context import HandlerContext
from headrace._errors import ArgumentError, is_hopeless
from headrace._flow import Flow
from headrace._message import Message
from headrace._outbox import OnPublished, Outbox, Parcel
from headrace._tasks import STRAYS_AS_ERRORS
from headrace.backend import CommitsAtomically

_BATCH = 500


class AtomicOutbox(Outbox):
    """Hands each input, with its outputs, to the subscription instead of the publisher."""

    def __init__(self, flow: Flow, context: HandlerContext, on_published: OnPublished) -> None:
        super().__init__(flow, context, on_published)
        subscription: object = context.subscription
        info = context.info
        if not (
            info.publisher is not None
            and isinstance(subscription, CommitsAtomically)
            and subscription.can_commit_with(info.publisher)
        ):
            raise ArgumentError(
                f"handler {info.name!r} cannot be atomic: that takes a group on Redis, and a "
                "publisher on the same Redis. Remove atomic=True, or use one RedisPubSub for both"
            )
        self._subscription = subscription
        self._waiting: list[Parcel] = []
        self._busy = False

    def _dispatch(self, parcel: Parcel) -> None:
        if parcel.source._acked:  # The function acked first, so there is no step left to join.
            super()._dispatch(parcel)
            return
        self._waiting.append(parcel)
        if not self._busy:
            self._busy = True
            self._tasks.start_soon(self._commit_waiting)

    async def _commit_waiting(self) -> None:
        while parcels := self._waiting[:_BATCH]:
            del self._waiting[:_BATCH]
            # Apart by topics, so that one which refuses writes fails only the inputs that use it.
            alike: defaultdict[frozenset[str], list[Parcel]] = defaultdict(list)
            for parcel in parcels:
                alike[frozenset([parcel.topic, *(to for to, _ in parcel.later)])].append(parcel)
            for group in alike.values():
                await self._commit(group)
        self._busy = False

    async def _commit(self, parcels: list[Parcel]) -> None:
        batch = [(parcel.source, _addressed(parcel)) for parcel in parcels]
        began, error = monotonic(), None
        try:
            with STRAYS_AS_ERRORS:
                await self._subscription.commit_with(batch)
        except Exception as failure:
            error = failure
        by_topic: defaultdict[str, list[Message]] = defaultdict(list)
        for _, outputs in batch:
            for output in outputs:
                by_topic[output.to or ""].append(output)
        for topic, outputs in by_topic.items():
            self._on_published(topic, outputs, monotonic() - began, error)
        for parcel in parcels:
            if len(parcels) > 1 and is_hopeless(error):
                await self._commit([parcel])  # Each alone, to find whose fault it is.
            else:
                self._settle(parcel, error)


def _addressed(parcel: Parcel) -> list[Message]:
    outputs = []
    for topic, messages in [(parcel.topic, parcel.messages), *parcel.later]:
        for message in messages:
            outputs.append(output := message.copy())
            output.to = topic
    return outputs
