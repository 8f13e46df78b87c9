"""Outputs that are stored in one step with their input's ack."""

import inspect
from collections import defaultdict
from time import monotonic
from typing import Any

from headrace._context import Context
from headrace._engine.flow import Flow
from headrace._engine.outputs import Outputs, Result
from headrace._errors import ArgumentError
from headrace._message import Message
from headrace._tasks import CatchUnexpectedCancel
from headrace.backend import CommitsAtomically
from headrace.backend._batching import Batcher, in_chunks
from headrace.backend._contract import is_hopeless
from headrace.backend._wrapping import through_wrappers

_BATCH_INPUTS = 500
_BATCH_BYTES = 4 * 1024 * 1024


class AtomicOutputs(Outputs):
    """Hands each input, with its outputs, to the subscription instead of the publisher."""

    def __init__(self, flow: Flow, context: Context) -> None:
        super().__init__(flow, context)
        subscription: object = context.subscription
        publisher: Any = context.publisher
        if not (
            publisher is not None
            and isinstance(subscription, CommitsAtomically)
            and subscription.can_commit_with(inspect.unwrap(publisher))
        ):
            raise ArgumentError(
                f"handler {context.name!r} cannot be atomic: that takes a group on Redis or SQL, "
                "and a publisher on the same Redis or database. Remove atomic=True, or use one "
                "backend for both"
            )
        self._subscription = subscription
        self._commits: Batcher[None, Result] = Batcher(self._commit_all, self._tasks.start)

    def _dispatch(self, result: Result) -> None:
        if result.source._acked:  # The function acked first, so there is no step left to join.
            super()._dispatch(result)
        else:
            self._commits.add(None, result)

    async def _commit_all(self, _key: None, results: list[Result]) -> None:
        # Apart by topics, so that one which refuses writes fails only the inputs that use it.
        alike: defaultdict[frozenset[str], list[Result]] = defaultdict(list)
        for result in results:
            alike[frozenset([result.topic, *(topic for topic, _ in result.later)])].append(result)
        for group in alike.values():
            for chunk in in_chunks(group, lambda r: max(1 / _BATCH_INPUTS, r.size / _BATCH_BYTES)):
                await self._commit(chunk)

    async def _commit(self, results: list[Result]) -> None:
        batch: list[tuple[Message, list[Message]]] = []
        began, error = monotonic(), None
        try:
            with CatchUnexpectedCancel():
                batch = [(result.source, await self._with_topics(result)) for result in results]
                await self._subscription.commit_with(batch)
        except Exception as failure:
            error = failure
        by_topic: defaultdict[str, list[Message]] = defaultdict(list)
        for _, outputs in batch:
            for output in outputs:
                by_topic[output.to or ""].append(output)
        for topic, outputs in by_topic.items():
            self._context.tell_observers("published", topic, outputs, monotonic() - began, error)
        if len(results) > 1 and is_hopeless(error):
            for result in results:  # Each alone, to find whose fault it is.
                await self._commit([result])
        else:
            self._settle(results, error)

    async def _with_topics(self, result: Result) -> list[Message]:
        outputs = []
        for run in [(result.topic, result.messages), *result.later]:
            for topic, messages in await through_wrappers(self._context.publisher, *run):
                for message in messages:
                    outputs.append(output := message.copy())
                    output.to = topic
        return outputs
