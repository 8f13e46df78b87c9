"""Moving the messages that keep failing to a poison topic."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from headrace import (
    ArgumentError,
    BrokerError,
    EarlierError,
    HandlerFunc,
    HeadraceError,
    Message,
    Publisher,
    RetryLater,
)
from headrace.backend import ChecksTopics, ReadsHistory
from headrace.lowlevel import (
    HandlerContext,
    check_backend,
    check_count,
    check_name,
    delivery_of,
    describe,
    handler_context,
    is_hopeless,
    traceback_of,
)
from headrace.middlewares._attempts import is_undecided, keep_here
from headrace.middlewares._callbacks import ErrorChoice, ErrorHook, Hook, error_test
from headrace.middlewares._quarantine import quarantined
from headrace.middlewares._retry import Retry

# In characters, so that an error cannot make the entry too large.
_LONGEST_REASON, _BRIEF_REASON, _LONGEST_TRACEBACK = 2000, 100, 4000
# These it has only if they are known. It may have others' from an earlier poisoning.
_OPTIONAL = ("group_poisoned", "position_poisoned", "published_at_poisoned")


class PoisonQueue:
    """Moves a message to `topic`, and acks it, once it has failed `max_attempts` times.

    A message that no retry can help goes at once. The entry is the message as it was fetched,
    with metadata that says where and why it failed. Until the entry is stored, the message stays
    unacked.

    If the entry cannot be published, only that publish is retried. A message that is rerun alone
    after a crash waits at most 30 seconds for another such call.

    Args:
        topic: Where the entries go.
        max_attempts: How many attempts a message gets.
        max_deliveries: Poison a message that the broker has delivered more often than this, as
            happens when it kills the process. At least 2, since those fetched beside it come back
            too: each is rerun alone, so that the next crash has one cause.
        publisher: By default the router's backend, else the handler's publisher.
        on: The errors that count: a class, a tuple of classes, or a predicate.
        on_poison: Called with the entry and the error, once the entry is stored.
    """

    def __init__(
        self,
        topic: str,
        *,
        max_attempts: int,
        max_deliveries: int | None = None,
        publisher: Publisher | None = None,
        on: ErrorChoice = Exception,
        on_poison: ErrorHook | None = None,
    ) -> None:
        if max_deliveries is not None:
            check_count("max_deliveries", max_deliveries, minimum=2)
        if publisher is not None:
            check_backend("publisher", publisher, "publish")
        self._topic = check_name("topic", topic)
        self._max_attempts = check_count("max_attempts", max_attempts)
        self._max_deliveries = max_deliveries
        self._publisher = publisher
        self._covers = error_test(on)
        self._on_poison = Hook("on_poison", on_poison, "entry", "error")

    @property
    def topic(self) -> str:
        """Where the entries go."""
        return self._topic

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()
        publisher = self._publisher_for(context)
        if context.info.subscribe_topic == self._topic:
            # Poisoning would put the message back where it came from, without end.
            context.log.info("this handler reads the poison topic, so it poisons nothing")
            return handle
        self._check_order(context)
        if isinstance(publisher, ChecksTopics):
            context.start_checks.append(partial(publisher.check_topic, self._topic))
        if self._max_deliveries is not None:
            handle = quarantined(handle, self._max_deliveries)

        async def poison_queue(message: Message) -> Sequence[Message]:
            if message.attempt > 1 and (earlier := self._earlier_verdict(message)):
                return await self._poison(message, *earlier, publisher)
            # If it fails further out, the next attempt must have the error itself to decide by.
            stays = message.attempt >= self._max_attempts or (
                message.attempt > 1 and is_hopeless(message.last_error)
            )
            try:
                return await handle(message)
            except Exception as error:
                if is_undecided(message) and self._is_final(error, message.attempt):
                    return await self._poison(message, error, message.attempt, publisher)
                stays = False
                raise
            finally:
                if stays:
                    keep_here(message)

        return poison_queue

    def _publisher_for(self, context: HandlerContext) -> Publisher:
        for publisher in (self._publisher, context.router_publisher, context.info.publisher):
            if publisher is not None and getattr(publisher, "stores_messages", True):
                return publisher
        raise ArgumentError(
            f"the PoisonQueue of handler {context.info.name!r} has no broker to publish to: "
            "pass it publisher=, or give the Router a pubsub that stores messages"
        )

    def _check_order(self, context: HandlerContext) -> None:
        chain = list(context.middlewares)
        if self in chain and any(isinstance(m, Retry) for m in chain[: chain.index(self)]):
            context.log.warning(
                "Retry is outside PoisonQueue, so a message can be poisoned before it is retried",
                hint="add the PoisonQueue first",
            )

    def _is_final(self, error: Exception, attempts: int) -> bool:
        if isinstance(error, RetryLater) and not error.counts:
            return False
        return is_hopeless(error) or (attempts >= self._max_attempts and self._covers(error))

    def _earlier_verdict(self, message: Message) -> tuple[Exception, int] | None:
        """The error and the attempts, if the last attempt was final but could not be acted on.

        That is so after a nack, or a failure outside this middleware, such as a publish.
        """
        error, attempts = message.last_error, message.attempt - 1
        if isinstance(error, _NotStoredError) and error.queue is self:
            return error.verdict
        if isinstance(error, EarlierError):
            return None
        error = error or HeadraceError("the message was nacked")
        return (error, attempts) if self._is_final(error, attempts) else None

    async def _poison(
        self, message: Message, error: Exception, attempts: int, publisher: Publisher
    ) -> Sequence[Message]:
        context = handler_context()
        entry = _entry_for(message, context, error, attempts)
        try:
            await self._store(entry, publisher)
        except Exception as failure:
            keep_here(message)
            raise _NotStoredError(self, (error, attempts), failure) from failure
        if (delivery := delivery_of(message)) is not None:
            delivery.poisoned, delivery.last_error = True, error
        context.log.error(
            "message poisoned", error, uuid=message.uuid, attempts=attempts, moved_to=self._topic
        )
        await self._on_poison(entry, error)
        return ()

    async def _store(self, entry: Message, publisher: Publisher) -> None:
        try:
            await publisher.publish(self._topic, entry)
        except BrokerError as error:
            if not error.permanent:
                raise
            # The message may be so near the broker's size limit that the error does not fit.
            del entry.metadata["traceback_poisoned"]
            entry.metadata["reason_poisoned"] = entry.metadata["reason_poisoned"][:_BRIEF_REASON]
            await publisher.publish(self._topic, entry)


class _NotStoredError(BrokerError):
    """Carries a verdict to the next attempt, which then has only to store the entry."""

    def __init__(
        self, queue: PoisonQueue, verdict: tuple[Exception, int], failure: Exception
    ) -> None:
        super().__init__(
            f"the poison topic {queue.topic!r} took no entry: {describe(failure)}",
            permanent=isinstance(failure, BrokerError) and failure.permanent,
        )
        self.queue = queue
        self.verdict = verdict


def _entry_for(
    message: Message, context: HandlerContext, error: Exception, attempts: int
) -> Message:
    fetched = message if (delivery := delivery_of(message)) is None else delivery.fetched
    entry, handler, source = fetched.copy(), context.info, cast(object, context.subscriber)
    entry.metadata |= {
        "reason_poisoned": describe(error)[:_LONGEST_REASON],
        "topic_poisoned": handler.subscribe_topic,
        "handler_poisoned": handler.name,
        "subscriber_poisoned": handler.subscriber_name,
        "attempts_poisoned": str(attempts),
        "traceback_poisoned": traceback_of(error)[-_LONGEST_TRACEBACK:],
    }
    position = source.position_of(fetched) if isinstance(source, ReadsHistory) else None
    published_at = f"{fetched.published_at:.3f}" if fetched.published_at else None
    for name, value in zip(_OPTIONAL, (handler.group, position, published_at), strict=True):
        entry.metadata.pop(name, None)
        if value:
            entry.metadata[name] = value
    return entry
