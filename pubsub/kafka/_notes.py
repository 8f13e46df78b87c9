"""The note: the text beside a committed offset, which says what is finished above it.

    headrace/3 5 <origin> <gaps> @<digest><numbers> #<numbers> =ValueError%3A%20no

docs/formats.md explains each word. A note lists what is unfinished, so it never grows as a record
finishes. That lets a reader give out only records that its next note is sure to have room for.
Notes outlive a release, so any change of meaning needs a new version.
"""

import math
import re
from base64 import urlsafe_b64encode
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import accumulate
from operator import sub
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple
from urllib.parse import quote, unquote

from headrace import EarlierError
from headrace.backend import encode_text

LONGEST_NOTE = 4000  # Brokers take 4,096 characters by default.
SHORTEST_NOTE = 250
# The characters to allow for the first three words, for a key, and for a gap at any distance.
HEAD_SIZE, KEY_SIZE, GAP_SIZE = 80, 28, 7

_DIGITS = ascii_uppercase + ascii_lowercase + digits + "-_"
_NUMBER = "[g-z0-9_-]{0,12}[A-Za-f]"
_KEY = rf" (?:@([\w-]{{8}})|#)((?:{_NUMBER}){{2}}(?:(?:{_NUMBER}){{3}})?)"
_NOTE = re.compile(
    rf"headrace/3 (?P<offset>\d{{1,19}}) (?P<origin>(?:{_NUMBER}){{4}}) (?P<gaps>(?:{_NUMBER})+)"
    rf"(?P<keys>(?:{_KEY})*)(?P<errors>(?: =\S*)*) *",
    re.ASCII,
)
_N = r"\d{1,19}"
_OLD_KEY = rf" @({_N}),([\w-]*),({_N})(?:,({_N}),({_N})(?:,({_N})(!?))?)?"
_OLD_NOTE = re.compile(
    rf"headrace/(?:1|(2)) (?P<offset>{_N})(?(1) (?P<time>{_N})(?P<keys>(?:{_OLD_KEY})+))"
    rf"(?P<runs>(?: {_N}\+{_N})+)(?P<errors>(?: =\S*)*) *",
    re.ASCII,
)
_MOST_OLD_GAPS = 100_000
_LONGEST_ERROR = 200
_FORGOTTEN = "the error's text did not fit beside the committed offset"


class Origin(NamedTuple):
    """Which log some offsets belong to, since a new or truncated one uses them again.

    Attributes:
        topic_id: 0 if it is not known.
        epoch: The leader epoch in which the log was last seen to be the same, or -1.
        offset: That of the newest record which was read, or -1.
        checksum: That record's.
    """

    topic_id: int = 0
    epoch: int = -1
    offset: int = -1
    checksum: int = 0

    def predates(self, topic_id: int) -> bool:
        """Whether it is of an earlier topic than the one that now has the name."""
        return 0 != self.topic_id != topic_id != 0


class Wait(NamedTuple):
    """What was handed back with a message. `due` is in epoch seconds."""

    attempt: int
    due: float
    error: EarlierError | None


class Behind(NamedTuple):
    """A key whose `records` from `offset` on are unfinished; with no digest, one record."""

    offset: int
    digest: str
    records: int
    wait: Wait | None = None


class Note(NamedTuple):
    """All is finished below `offset`, and below `end` except the `gaps` and the keys `behind`."""

    offset: int
    origin: Origin = Origin()
    end: int = 0
    gaps: Sequence[int] = ()
    behind: Sequence[Behind] = ()

    def passed(self, offsets: range) -> int:
        """How many of these, from `offset` on, are finished or belong to a key that is behind."""
        inside = range(max(offsets.start, self.offset), min(offsets.stop, self.end))
        return len(inside) - sum(gap in inside for gap in self.gaps)


def digest_of(key: str) -> str:
    """Eight characters that stand for a key."""
    return urlsafe_b64encode(blake2b(encode_text(key), digest_size=6).digest()).decode()


@lru_cache(1024)
def spell(number: int) -> str:
    """Five bits a character, lowest first. The sixth bit says that another character follows."""
    return _DIGITS[number] if number < 32 else _DIGITS[32 + number % 32] + spell(number // 32)


def spell_steps(start: int, offsets: Sequence[int]) -> str:
    """Rising offsets, each as its distance from the one before."""
    return "".join(map(spell, map(sub, offsets, [start, *offsets])))


def write(note: Note, room: int = LONGEST_NOTE) -> str:
    """The text. If it needs more than `room`, it forgets errors, and then finished work."""
    offset, (topic_id, epoch, newest, checksum), end, gaps, behind = note
    origin = "".join(map(spell, (topic_id, epoch + 1, newest + 1, checksum)))
    words = [f"headrace/3 {offset}", origin, spell_steps(offset, [*gaps, max(end, offset)])]
    errors: dict[str, int] = {}
    for start, digest, records, wait in sorted(behind, key=lambda each: each.offset):
        numbers, offset = [start - offset, records], start
        if wait is not None:
            numbers += wait.attempt, math.ceil(wait.due), 0
        if wait is not None and wait.error is not None:
            place = errors.setdefault(str(wait.error)[:_LONGEST_ERROR], len(errors) + 1)
            numbers[-1] = 2 * place + wait.error.hopeless
        words.append((f"@{digest}" if digest else "#") + "".join(map(spell, numbers)))
    if (excess := len(text := " ".join(words)) - room) <= 0:
        text += "".join(f" ={quote(encode_text(error))}" for error in errors)
        return text if len(text) <= room else text[: room + 1].rpartition(" ")[0]
    if gaps or behind:
        end = gaps[-min(excess, len(gaps))] if gaps else note.offset
        kept = [each for each in behind if each.offset < end]
        return write(
            Note(note.offset, note.origin, end, gaps[: bisect_left(gaps, end)], kept), room
        )
    return ""


def read(offset: int, text: str) -> Note:
    """What the text says: nothing, if it is of another kind or the offset was moved."""
    parts = _NOTE.fullmatch(text) or _OLD_NOTE.fullmatch(text)
    if parts is None or int(parts["offset"]) != offset:
        return Note(offset)
    errors = [unquote(word) for word in parts["errors"].split(" =")[1:]]
    if parts.re is _OLD_NOTE:
        return _read_old(offset, parts, errors)
    topic_id, epoch, newest, checksum = _numbers_in(parts["origin"])
    _, *gaps, end = accumulate(_numbers_in(parts["gaps"]), initial=offset)
    behind, start = [], offset
    for digest, numbers in re.findall(_KEY, parts["keys"]):
        step, records, *waiting = _numbers_in(numbers)
        wait = None
        if waiting:
            attempt, due, code = waiting
            wait = Wait(attempt, due, _error(errors, code // 2 - 1, code % 2) if code > 1 else None)
        behind.append(Behind(start := start + step, digest, records, wait))
    return Note(offset, Origin(topic_id, epoch - 1, newest - 1, checksum), end, gaps, behind)


def _numbers_in(word: str) -> Iterable[int]:
    for number in re.findall(_NUMBER, word):
        yield sum(_DIGITS.index(digit) % 32 << 5 * place for place, digit in enumerate(number))


def _error(errors: list[str], index: int, hopeless: object) -> EarlierError:
    reason = errors[index] if index < len(errors) else _FORGOTTEN
    return EarlierError(reason, hopeless=bool(hopeless))


def _read_old(offset: int, parts: re.Match[str], errors: list[str]) -> Note:
    """Versions 1 and 2, which count unfinished and finished records in turn."""
    behind, start = [], offset
    for step, digest, records, attempt, due, index, mark in re.findall(
        _OLD_KEY, parts["keys"] or ""
    ):
        error = _error(errors, int(index), mark) if index else None
        wait = Wait(int(attempt), int(parts["time"]) + int(due), error) if attempt else None
        behind.append(Behind(start := start + int(step), digest, int(records), wait))
    gaps: list[int] = []
    end = offset
    for word in parts["runs"].split():
        unfinished, finished = map(int, word.split("+"))
        if len(gaps) + unfinished > _MOST_OLD_GAPS:
            break
        gaps += range(end, end + unfinished)
        end += unfinished + finished
    return Note(offset, Origin(), end, gaps, behind)
