"""Reporting failures to Sentry."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from headrace import HandlerFunc, HandlerInfo, Message, Observer, RetryLater, Router
from headrace.lowlevel import delivery_of, handler_context, needs_extra, printable, router_context

_FIRST = "first_failure"


class Sentry:
    """Reports a message's first failure, its poisoning, and a job that has failed for good.

    Call `sentry_sdk.init` yourself. Each call has a scope of its own, tagged with the handler,
    topic and uuid. A report has no payload and no local variables, and its secrets are masked.

    The tags are `headrace.handler`, `headrace.topic`, `headrace.uuid` and `headrace.outcome`. A job
    that fails outside a call is named only by its queue.
    """

    def __init__(self) -> None:
        with needs_extra("sentry"):
            import sentry_sdk.utils

        self._sdk = sentry_sdk

    def __call__(self, router: Router) -> None:
        reporter = _Reporter(self._sdk)
        router_context(router).middlewares.insert(0, reporter.around_calls)
        router.observe(reporter)


class _Reporter(Observer):
    def __init__(self, sdk: Any) -> None:
        self._sdk = sdk
        self._reported: set[Message] = set()  # attempts, until they are settled
        self._failed_jobs = Counter[str]()  # by handler: reported, and not yet announced

    def around_calls(self, handle: HandlerFunc) -> HandlerFunc:
        handler = handler_context().info

        async def report_failures(message: Message) -> Sequence[Message]:
            with self._sdk.isolation_scope() as scope:
                scope.clear_breadcrumbs()
                scope.set_tags(_tags(handler, message))
                try:
                    outputs = await handle(message)
                except Exception as error:
                    is_failure = not isinstance(error, RetryLater) or error.counts
                    if outcome := _ending(message) or (is_failure and _first(message)):
                        self._reported.add(message)
                        self._report(error, outcome, handler, message)
                    raise
                if (outcome := _ending(message)) and (last_error := _last_error(message)):
                    self._report(last_error, outcome, handler, message)
                return outputs

        return report_failures

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        """Reports what fails after the middleware has returned, as a publish does."""
        if message in self._reported:
            self._reported.remove(message)
        elif not acked and (outcome := _first(message)) and (error := _last_error(message)):
            self._report(error, outcome, handler, message)

    def measured(self, handler: HandlerInfo, name: str, value: float) -> None:
        """Reports a job that has failed in no call, and so without an error or a message."""
        if name != "jobs_failed":
            return
        if self._failed_jobs[handler.name]:
            self._failed_jobs[handler.name] -= 1
            return
        tags = {"headrace.handler": handler.name, "headrace.outcome": "job_failed"}
        text = f"a job of {handler.name!r} failed outside a call: `headrace jobs list` says why"
        self._sdk.capture_message(text, "error", tags=tags)

    def _report(
        self, error: Exception, outcome: str, handler: HandlerInfo, message: Message
    ) -> None:
        self._failed_jobs[handler.name] += outcome == "job_failed"
        mechanism = {"type": "headrace", "handled": False}
        event, hint = self._sdk.utils.event_from_exception(error, mechanism=mechanism)
        with self._sdk.new_scope() as scope:
            scope.set_tags(_tags(handler, message) | {"headrace.outcome": outcome})
            scope.add_event_processor(lambda event, _hint: _scrubbed(event))
            # Given the error, the SDK would drop a poisoning as a repeat of the first failure.
            scope.capture_event(event, hint if outcome == _FIRST else None)


def _first(message: Message) -> str:
    return _FIRST if message.attempt == 1 else ""


def _ending(message: Message) -> str:
    """How the message's work was given up, if it was."""
    if (delivery := delivery_of(message)) is None:
        return ""
    return "poisoned" if delivery.poisoned else delivery.failure


def _last_error(message: Message) -> Exception | None:
    return None if (delivery := delivery_of(message)) is None else delivery.last_error


def _tags(handler: HandlerInfo, message: Message) -> dict[str, str]:
    tags = {
        "headrace.handler": handler.name,
        "headrace.topic": handler.subscribe_topic,
        "headrace.uuid": message.uuid,
    }
    if chain := message.metadata.get("correlation_id"):
        tags["correlation_id"] = chain
    return tags


def _scrubbed(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _scrubbed(each) for name, each in part.items() if name != "vars"}
    if isinstance(part, list | tuple):
        return list(map(_scrubbed, part))
    return printable(part, keep="\n\t") if isinstance(part, str) else part
