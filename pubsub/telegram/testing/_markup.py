"""What a formatted text shows, and the mistakes in markup for which Telegram refuses it.

It shares nothing with the publisher's own reading of markup, so that each can check the other.
"""

import html
import re

from headrace.pubsub.telegram.testing._http import bad_request

_TAGS = [
    "a",
    "b",
    "strong",
    "i",
    "em",
    "s",
    "strike",
    "del",
    "u",
    "ins",
    "tg-spoiler",
    "tg-emoji",
    "tg-time",
    "span",
    "pre",
    "code",
    "blockquote",
]
_TAG = re.compile(r"<(/?)([^\s>]*)[^>]*>?")
_LEGACY = re.compile(
    r"\\([_*`\[])|```(.*?)```|`(?!``)(.*?)`|\*(.*?)\*|_(.*?)_|\[(.*?)\](?:\(.*?\))?|([^_*`\[])",
    re.DOTALL,
)
_V2 = re.compile(
    r"\\(?P<escaped>[\x01-\x7e])|```(?:[^\s`]*\n)?(?P<pre>(?:\\.|[^`\\])*)```"
    r"|`(?!``)(?P<code>(?:\\.|[^`\\])*)`|(?P<mark>__|\|\||[*_~]|!?\[)"
    r"|(?P<link>\](?:\((?:\\.|[^)\\])*\))?)|.",
    re.DOTALL,
)


def shown(text: str, parse_mode: object) -> str:
    """The text without its markup."""
    match str(parse_mode or "none").lower():
        case "none":
            return text
        case "html":
            return _html(text)
        case "markdown":
            return _legacy(text)
        case "markdownv2":
            return _v2(text)
    raise bad_request("unsupported parse_mode")


def _broken(reason: str) -> Exception:
    return bad_request(f"can't parse entities: {reason}")


def _html(text: str) -> str:
    opened: list[str] = []
    for match in _TAG.finditer(text):
        name = match[2].lower()
        if not match[0].endswith(">"):
            raise _broken("Unclosed start tag")
        if not match[1]:
            if name not in _TAGS:
                raise _broken(f'Unsupported start tag "{name}"')
            opened.append(name)
        elif not opened or name not in (opened.pop(), ""):
            raise _broken("Unmatched end tag")
    if opened:
        raise _broken(f'Can\'t find end tag corresponding to start tag "{opened[-1]}"')
    entity = r"&(?:#\w+|lt|gt|amp|quot);"
    return re.sub(entity, lambda match: html.unescape(match[0]), _TAG.sub("", text))


def _legacy(text: str) -> str:
    parts, position = [], 0
    while position < len(text):
        if (match := _LEGACY.match(text, position)) is None:
            offset = len(text[:position].encode())
            raise _broken(f"Can't find end of the entity starting at byte offset {offset}")
        parts.append(match[match.lastindex or 0])
        position = match.end()
    return "".join(parts)


def _v2(text: str) -> str:
    parts: list[str] = []
    opened: list[str] = []
    in_quote = False
    for match in _V2.finditer(text):
        raw, kind, after = match[0], match.lastgroup, text[match.end() : match.end() + 1]
        if kind in ("escaped", "pre", "code"):
            parts.append(re.sub(r"\\(.)", r"\1", match[kind]))
        elif opened[-1:] == ["[" if kind == "link" else raw]:
            opened.pop()
        elif raw == "||" and in_quote and after in ("", "\r", "\n"):
            in_quote = False
        elif kind == "mark":
            opened.append(raw.removeprefix("!"))
        elif raw == ">" and (not parts or parts[-1].endswith("\n")):
            in_quote = True
        elif raw == "`":
            raise _broken("Can't find end of Code entity")
        elif raw[0] in "]()>#+-=|{}.!":
            raise _broken(
                f"Character '{raw[0]}' is reserved and must be escaped with the preceding '\\'"
            )
        else:
            parts.append(raw)
            in_quote = in_quote and (raw != "\n" or after == ">")
    if opened:
        raise _broken(f"Can't find end of the entity that begins with {opened[-1]}")
    return "".join(parts)
