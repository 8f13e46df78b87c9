"""The note: the text beside a committed offset, which says what is finished above it.

`headrace/1 5 1+4 2+3` is a note for offset 5. Each further word passes over some offsets and then
counts finished ones: 6 to 9, and 12 to 14.

Version 2 adds exceptions to those runs, and is written only when there are any:

    headrace/2 5 1798270000 @0,Zm9vYmFy,250,3,60,0 @7,,1 0+1000 =ValueError%3A%20no

After the offset comes a time. Each `@` word passes over some offsets, from the one before, to where
a key's unfinished records begin. Then come the key's digest (none for a record that waits alone),
how many records those are and, if the first was handed back, its attempt, the seconds from that
time until it is due, and which `=` word is its error, with a `!` if that was hopeless.

Words come in this order so that a note can be cut short anywhere, and then only forgets finished
work. Notes outlive a release, so any change of meaning needs a new version.
"""

import math
import re
from base64 import urlsafe_b64encode
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import quote, unquote

from headrace import EarlierError

LONGEST_NOTE = 4000  # Brokers take 4,096 characters by default.

_N = "[0-9]{1,19}"
_KEY = rf" @({_N}),([\w-]*),({_N})(?:,({_N}),({_N})(?:,({_N})(!?))?)?"
_NOTE = re.compile(
    rf"headrace/(?:1 (?P<first>{_N})|2 (?P<second>{_N}) (?P<time>{_N})(?P<keys>(?:{_KEY})+))"
    rf"(?P<runs>(?: {_N}\+{_N})+)(?P<errors>(?: =\S*)*)",
    re.ASCII,
)
_LONGEST_ERROR = 200
_FORGOTTEN = "the error's text did not fit beside the committed offset"


class Wait(NamedTuple):
    """What was handed back with a message. `due` is in epoch seconds."""

    attempt: int
    due: float
    error: EarlierError | None


class Behind(NamedTuple):
    """A key whose `count` records from `offset` on are unfinished; with no digest, one record."""

    offset: int
    digest: str
    records: int
    wait: Wait | None = None


class Note(NamedTuple):
    """The records in the `finished` runs are done with, except those of the keys `behind`."""

    finished: list[range]
    behind: list[Behind]


def digest_of(key: str) -> str:
    """Eight characters that stand for a key."""
    digest = blake2b(key.encode("utf-8", "surrogateescape"), digest_size=6).digest()
    return urlsafe_b64encode(digest).decode()


def write(offset: int, note: Note) -> tuple[str, int]:
    """The text, and how many of the note's runs are in it."""
    if not note.finished:
        return "", 0
    words, reached = [f"headrace/1 {offset}"], offset
    errors: dict[str, int] = {}
    if note.behind:
        time = min((math.ceil(b.wait.due) for b in note.behind if b.wait), default=0)
        words = [f"headrace/2 {offset} {time}"]
    for start, digest, records, wait in sorted(note.behind, key=lambda behind: behind.offset):
        word, reached = f"@{start - reached},{digest},{records}", start
        if wait is not None:
            word += f",{wait.attempt},{math.ceil(wait.due) - time}"
        if wait is not None and wait.error is not None:
            index = errors.setdefault(str(wait.error)[:_LONGEST_ERROR], len(errors))
            word += f",{index}{'!' * wait.error.hopeless}"
        words.append(word)
    reached, before_runs = offset, len(words)
    for run in note.finished:
        words.append(f"{run.start - reached}+{len(run)}")
        reached = run.stop
    words += (f"={quote(error, errors='replace')}" for error in errors)
    if len(text := " ".join(words)) <= LONGEST_NOTE:
        return text, len(note.finished)
    text = text[:LONGEST_NOTE].rpartition(" ")[0]
    runs = min(text.count("+"), len(words) - before_runs)
    return text if runs else "", runs


def read(offset: int, text: str) -> Note:
    """What the text says: nothing, if it is of another kind or the offset was moved."""
    note = Note([], [])
    if not (parts := _NOTE.fullmatch(text)) or int(parts["first"] or parts["second"]) != offset:
        return note
    errors, reached = parts["errors"].split(" =")[1:], offset
    for gap, digest, records, attempt, due, index, mark in re.findall(_KEY, parts["keys"] or ""):
        error = None
        if index:
            reason = unquote(errors[int(index)]) if int(index) < len(errors) else _FORGOTTEN
            error = EarlierError(reason, hopeless=bool(mark))
        wait = Wait(int(attempt), int(parts["time"]) + int(due), error) if attempt else None
        note.behind.append(Behind(reached := reached + int(gap), digest, int(records), wait))
    reached = offset
    for word in parts["runs"].split():
        gap, length = map(int, word.split("+"))
        note.finished.append(range(reached + gap, reached := reached + gap + length))
    return note
