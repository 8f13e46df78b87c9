"""From requests and their options to submissions that a store takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypedDict, Unpack

import msgspec

from headrace import ArgumentError, ArgumentTypeError, Message
from headrace.backend import check_outgoing, in_chunks
from headrace.jobs._entries import PAGE, TOP_PRIORITY
from headrace.jobs._requests import stored_request, valid_text
from headrace.jobs._store import (
    COMMANDS_PER_CALL,
    LARGEST_REQUEST,
    TEXT_PER_CALL,
    Options,
    milliseconds,
)
from headrace.lowlevel import check_count, check_duration, check_name

_MOST_INPUTS = 100_000


class SharedOptions(TypedDict, total=False):
    """The options of `JobQueue.submit` that many jobs can share."""

    ttl: float | timedelta | None
    key: str | None
    priority: int
    owner: str | int | None
    delay: float | timedelta | None
    after: Iterable[str] | None
    supersede: bool


@dataclass(slots=True)
class Submission:
    """Jobs that have been checked, and are yet to be stored."""

    options: Options
    after: list[str]
    ids: list[str]
    messages: list[Message]

    def texts(self) -> list[tuple[str, int]]:
        """The jobs in parts that each fit in one call: a part's text, and how many it has."""
        return list(self._texts())

    def _texts(self) -> Iterator[tuple[str, int]]:
        rows = []
        for job_id, message in zip(self.ids, self.messages, strict=True):
            request, key = stored_request(message), message.key
            if (size := len(message.payload) + len(key or "")) > LARGEST_REQUEST:
                raise ArgumentError(
                    f"the request has {size:,} bytes, and may have {LARGEST_REQUEST:,}: store it "
                    "elsewhere, and submit where it is"
                )
            rows.append((job_id, valid_text(key) if key else "", request))
        each = (1 + len(self.options.after)) / COMMANDS_PER_CALL
        for chunk in in_chunks(rows, lambda row: each + len(row[2]) / TEXT_PER_CALL):
            yield msgspec.json.encode((self.options, chunk)).decode(), len(chunk)


def submission_of(
    requests: Iterable[object], job_id: str | None, /, **given: Unpack[SharedOptions]
) -> Submission:
    """Raises `ArgumentError` or `ArgumentTypeError` for whatever cannot be a job."""
    if unknown := given.keys() - SharedOptions.__optional_keys__:
        raise ArgumentTypeError(f"{min(unknown)}= is not an option here: see submit")
    options = Options(job_id is None, checked_owner(given.get("owner")), given.get("priority", 0))
    if check_count("priority", options.priority, minimum=-TOP_PRIORITY) > TOP_PRIORITY:
        raise ArgumentError(f"priority must be {TOP_PRIORITY} or less, not {options.priority}")
    if (ttl := given.get("ttl")) is not None:
        options.ttl = milliseconds(check_duration("ttl", ttl))
    if (delay := given.get("delay")) is not None:
        options.delay = milliseconds(check_duration("delay", delay, allow_zero=True))
    inputs = [] if given.get("after") is None else listed("after", given["after"])
    after = [checked_id(each, "after") for each in inputs]
    if len(after) > _MOST_INPUTS:
        raise ArgumentError(f"after has {len(after):,} jobs, and may have {_MOST_INPUTS:,}")
    options.inputs, options.after = len(after), ["\n".join(page) for page in pages_of(after)]
    key, options.supersede = given.get("key"), bool(given.get("supersede"))
    messages = [Message.of(request, key=key) for request in requests]
    if options.supersede and not all(message.key for message in messages):
        raise ArgumentError("supersede=True needs a key, which says what the job replaces")
    check_outgoing(messages)
    ids = [message.uuid for message in messages] if job_id is None else [checked_id(job_id)]
    return Submission(options, after, ids, messages)


def pages_of(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + PAGE] for start in range(0, len(ids), PAGE)]


def listed(argument: str, values: object) -> list[object]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{argument} must be a list, not {type(values).__name__}")
    return list(values)


def checked_owner(owner: object) -> str:
    if isinstance(owner, int) and not isinstance(owner, bool):
        return str(owner)
    return "" if owner is None else valid_text(check_name("owner", owner))


def checked_id(job_id: object, argument: str = "job_id") -> str:
    if not (text := check_name(argument, job_id)).isprintable():
        raise ArgumentError(f"{argument} must be printable text, not {text!r}")
    return text
