"""Cutting a long text into messages that Telegram accepts."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any

from headrace.pubsub.telegram._markup import byte_length, cut, sizes, tokenize
from headrace.pubsub.telegram._params import Params

# In UTF-16 units, which are never fewer than code points, whichever of them Telegram counts.
_LONGEST = 4096
_MOST_BYTES = 32_768  # of a text with its markup
_FIRST_ONLY = ("reply_parameters", "reply_to_message_id", "message_effect_id")
_LAST_ONLY = ("reply_markup",)


def split_message(params: Params) -> list[Params]:
    """The parameters of one `sendMessage`, as those of as many as its text needs."""
    text, mode = params.get("text"), params.get("parse_mode")
    if not isinstance(text, str) or _units(text) <= _LONGEST:
        return [params]
    changes = _split_markup(text, str(mode)) if mode else _split_plain(text, params.get("entities"))
    parts = [params | change for change in changes]
    # What an ephemeral message replies to is also what allows it, so each part keeps that.
    first_only = () if "ephemeral_message_parameters" in params else _FIRST_ONLY
    for others, names in ((parts[1:], first_only), (parts[:-1], _LAST_ONLY)):
        for part in others:
            for name in names:
                part.pop(name, None)
    return parts or [params]


def _split_plain(text: str, entities: object) -> Iterator[Params]:
    start = 0
    for piece in _pieces(text, lambda _: _LONGEST):
        end = start + _units(piece)
        change: Params = {"text": piece}
        if isinstance(entities, list):
            change["entities"] = list(_entities_between(entities, start, end))
        if piece.strip():  # Telegram refuses a blank message.
            yield change
        start = end


def _split_markup(text: str, parse_mode: str) -> Iterator[Params]:
    """One limit is on what the reader sees, and one on the bytes with their markup.

    Markup that is broken, or that leaves no room for text, is left for Telegram to explain.
    """
    if (tokens := tokenize(text, parse_mode)) is None:
        return
    totals, added = sizes(tokens)
    room = _MOST_BYTES - added
    shown = "".join(token.shown for token in tokens)
    fits = _units(shown) <= _LONGEST and byte_length(text) <= _MOST_BYTES
    if fits or room < _MOST_BYTES // 2:
        return

    def longest_from(start: int) -> int:
        return min(max(bisect_right(totals, totals[start] + room) - 1 - start, 1), _LONGEST)

    pieces = list(_pieces(shown, longest_from))
    for piece, marked_up in zip(pieces, cut(tokens, map(len, pieces)), strict=True):
        if piece.strip():
            yield {"text": marked_up}


def _pieces(text: str, longest_from: Callable[[int], int]) -> Iterator[str]:
    """Pieces that join up to `text`, ending at a paragraph, a line or a word where one is near."""
    start = 0
    while start < len(text):
        piece = text[start : start + longest_from(start)]
        while (excess := _units(piece) - _LONGEST) > 0:
            piece = piece[: -((excess + 1) // 2)]
        if start + len(piece) < len(text):
            for gap in ("\n\n", "\n", " "):
                if (found := piece.rfind(gap, len(piece) // 2)) >= 0:
                    piece = piece[: found + len(gap)]
                    break
        yield piece
        start += len(piece)


def _entities_between(entities: list[Any], start: int, end: int) -> Iterator[Any]:
    for entity in entities:
        match entity:
            case {"offset": int(offset), "length": int(length)}:
                first, last = max(offset, start), min(offset + length, end)
                if first < last:
                    yield entity | {"offset": first - start, "length": last - first}
            case _:
                yield entity  # Telegram will say what is wrong with it.


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
