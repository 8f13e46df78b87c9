"""Text as it is stored, and text as it is shown.

Text is stored as UTF-8. A broker may hold bytes that are not, such as a binary Kafka key. Each such
byte is read as one lone surrogate and written as that byte again, so it passes through unchanged.

What is shown or kept for people to read goes through `printable`: logs, spans, stored errors and
the command's output.
"""

import re

TEXT_ERRORS = "surrogateescape"
"""The error handler of `encode_text` and `decode_text`, for a library that converts by itself."""

_MASK = "***"
_LONGEST_SECRET = 2500
_SECRET_NAME = (
    r"[\w.-]{0,40}?(?:passw(?:or)?d|pwd|secret|token|api[_-]?key|signature|credentials?"
    r"|(?:access|secret|private)[_-]?key)"
)
# In each pattern, group 1 is what stays.
_SECRETS = [
    # A URL's password ends at the last @ before the host, and a lone user name is often a token.
    re.compile(r"(://[^\s:/\['\"]{0,256}:)(?!\d+(?:[/?#,]|['\"]?(?:\s|$)))\S{1,2048}(?=@)"),
    re.compile(r"(?i)(%3A%2F%2F[\w.~-]{0,256}%3A)[\w.~%-]{1,2048}(?=%40)"),  # inside another URL
    re.compile(r"(https?://)[^\s:/@'\"]{1,2048}(?=@)"),
    # A Telegram bot's token, whose first part is the bot's public id.
    re.compile(r"(?i)((?<!\d)\d{3,20}(?::|%3A))[\w-]{30,}"),
    re.compile(r"(?i)(/bot\d{1,20}(?::|%3A))[\w-]+"),
    # A query's or a connection string's parameter.
    re.compile(r"(?i)([?&](?:key|sig|auth|code)=)[^\s&'\"#]+"),
    re.compile(rf"(?i)((?<![\w.-]){_SECRET_NAME}=)(?:'[^']*'|\"[^\"]*\"|[^\s&'\"]+)"),
    re.compile(rf"(?i)(['\"]{_SECRET_NAME}['\"]: ?b?['\"])[^'\"]+"),
    re.compile(r"(?i)(\bauthorization['\"]?[:,=] ?b?['\"]?(?:\w+ )?)[^\s'\"]+"),
    re.compile(rf"(?i)(\bx-{_SECRET_NAME}(?:: ?|['\"], b?['\"]))[^\s'\"]+"),  # a header
    re.compile(r"(?i)(\bcookie(?:: ?|['\"][:,] ?b?['\"]))[^\s=]{1,256}=[^\r\n'\"]*"),
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
    # These webhooks have their secret in their path.
    re.compile(r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[\w/-]+"),
]
# Control characters, line separators, what reverses the direction of text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def encode_text(text: str) -> bytes:
    """Text as it is stored. That of a message which has passed `check_outgoing` cannot fail."""
    return text.encode("utf-8", TEXT_ERRORS)


def decode_text(stored: bytes) -> str:
    """Stored bytes as text. It cannot fail, and `encode_text` gives the same bytes back."""
    return stored.decode("utf-8", TEXT_ERRORS)


def is_storable(text: str) -> bool:
    """Whether the text would be read back as it is. Half of a surrogate pair would not."""
    try:
        return text.isascii() or decode_text(encode_text(text)) == text
    except UnicodeEncodeError:
        return False


def escaped(text: str, *, keep: str = "") -> str:
    """The text, with what could control a terminal spelt out, except the characters in `keep`."""
    return _UNSAFE.sub(lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)


def printable(text: str, *, keep: str = "", limit: int | None = None) -> str:
    """As `escaped`, with passwords, tokens and keys masked, and cut after `limit` characters."""
    if limit is not None and len(text) > limit:
        # Masking comes first, since a secret that is cut in two is not recognised.
        return printable(text[: limit + _LONGEST_SECRET], keep=keep)[:limit] + "…"
    for secret in _SECRETS:
        text = secret.sub(rf"\1{_MASK}", text)
    return escaped(text, keep=keep)
