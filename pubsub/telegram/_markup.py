"""Just enough of HTML and Markdown to cut a formatted text without breaking its markup."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_HTML = re.compile(r"<(/?)([\w-]+)[^>]*>|&(?:#(\w{1,8})|lt|gt|amp|quot);|.", re.DOTALL)
_FENCE = r"```(?:[^\s`]*\n)?"
_LINK = r"\[(?=(?:\\.|[^]\\]){0,4096}+(\]\((?:\\.|[^)\\]){0,4096}+\)))"
_MARKDOWN = re.compile(rf"(\\[_*`\[])|{_FENCE}|{_LINK}|[*_`]", re.DOTALL)
_MARKDOWN_V2 = re.compile(rf"(\\.)|{_FENCE}|!?{_LINK}|__|\|\||[*_`~]", re.DOTALL)
_EXPANDABLE_END = re.compile(r"\|\|(?=\r?\n|\Z)")
_WIDEST = "\U00010000"  # What a numeric character reference is counted as.


class Token(NamedTuple):
    """One character that the reader sees, or else a mark: it opens if it has a `closer`.

    A block quotation's closer may be empty, since the end of its last line closes it.
    """

    raw: str
    shown: str = ""
    closer: str | None = None

    @property
    def opens(self) -> bool:
        return self.closer is not None


def tokenize(text: str, parse_mode: str) -> list[Token] | None:
    """The text's tokens, or None if the mode is unknown or the marks do not pair up."""
    match parse_mode.lower():
        case "html":
            tokens = list(_html(text))
        case "markdown" | "markdownv2" as mode:
            tokens = _markdown(text, nests=mode == "markdownv2")
        case _:
            return None
    depth = 0
    for token in tokens:
        if not token.shown and (depth := depth + (1 if token.opens else -1)) < 0:
            return None
    return None if depth else tokens


def sizes(tokens: list[Token]) -> tuple[list[int], int]:
    """The bytes up to each character that is shown, marks included, and the most that cuts add."""
    totals, total, opened, most = [0], 0, [0], 0
    for token in tokens:
        total += byte_length(token.raw)
        if token.shown:
            totals.append(total)
        elif token.closer is not None:
            opened.append(opened[-1] + byte_length(token.raw + token.closer))
            most = max(most, opened[-1])
        else:
            opened.pop()
    totals[-1] = total
    return totals, 2 * most


def byte_length(text: str) -> int:
    return len(text.encode())


def cut(tokens: list[Token], lengths: Iterable[int]) -> Iterator[str]:
    """Texts that show so many characters each. A mark open at a cut is closed and opened again."""
    opened: list[Token] = []
    position = 0
    for length in lengths:
        parts = [mark.raw for mark in opened]
        while position < len(tokens):
            token = tokens[position]
            if not length and (token.shown or token.opens):
                break
            parts.append(token.raw)
            position += 1
            if token.shown:
                length -= 1
            elif token.opens:
                opened.append(token)
            else:
                opened.pop()
        yield "".join([*parts, *(mark.closer or "" for mark in reversed(opened))])


def _html(text: str) -> Iterator[Token]:
    for match in _HTML.finditer(text):
        raw, slash, tag, number = match[0], *match.groups()
        if tag:
            yield Token(raw, closer=None if slash else f"</{tag}>")
        else:
            yield Token(raw, _WIDEST if number else raw[0])


def _markdown(text: str, *, nests: bool) -> list[Token]:
    tokens: list[Token] = []
    closers: list[str] = []
    quote: int | None = None  # where the block quotation that is open begins, in `tokens`
    position, starts_line = 0, True
    while position < len(text):
        closer = closers[-1] if closers else None
        literal = closer is not None and (not nests or closer.startswith("`"))
        match = (_MARKDOWN_V2 if nests else _MARKDOWN).match(text, position)
        underline = closer == "_" and match is not None and match[0] == "__"
        if match and match[1] and (nests or not literal):
            token = Token(match[0], match[0][1])
        elif closer and text.startswith(closer, position) and not underline:
            token = Token(closers.pop())
        elif quote is not None and text.startswith("\n>", position):
            token = Token("\n>", "\n")
        elif quote is not None and not closer and _EXPANDABLE_END.match(text, position):
            tokens[quote], token, quote = Token(">", closer="||"), Token("||"), None
        elif quote is not None and not closer and text[position] == "\n":
            token, quote = Token(""), None
        elif nests and starts_line and quote is None and not closer and text[position] == ">":
            token, quote = Token(">", closer=""), len(tokens)
        elif match and not literal:
            closers.append(match[2] or match[0][:3])
            token = Token(match[0], closer=closers[-1])
        else:
            token = Token(text[position], text[position])
        tokens.append(token)
        position += len(token.raw)
        starts_line = token.shown == "\n" if token.shown else starts_line
    return tokens if quote is None else [*tokens, Token("")]
