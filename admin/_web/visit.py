"""One request, and the links between pages. Names go through both unchanged, whatever they hold."""

import math
from urllib.parse import parse_qs, quote, urlencode

from markupsafe import Markup
from starlette.requests import Request

from headrace import ArgumentError
from headrace.admin._web.watch import Watch
from headrace.backend import TEXT_ERRORS, decode_text

_LARGEST_FORM = 4 * 1024 * 1024


def query(**fields: object) -> str:
    """A query string of the fields that have a value."""
    given = {name: value for name, value in fields.items() if value not in (None, "")}
    return urlencode(given, doseq=True, errors=TEXT_ERRORS)


def link(page: str, **fields: object) -> str:
    """A relative address. All pages lie side by side, so it holds wherever they are mounted."""
    return f"./{page}?{query(**fields)}".removesuffix("?")


def href(page: str, **fields: object) -> Markup:
    """`link`, for a template. As markup it is not masked, as a `key=` in it would be."""
    return Markup.escape(link(page, **fields))


class Visit:
    """The fields of a request's query and form, and what its sender may do."""

    def __init__(self, request: Request, watch: Watch, *, may_write: bool) -> None:
        self.request = request
        self.watch = watch
        self.admin = watch.admin
        self.may_write = may_write
        self.root = quote(request.scope.get("root_path", "")) + "/"
        self._fields: dict[str, list[str]] = {}

    async def read_fields(self) -> None:
        """Read them. A search form carries the fields that it does not show inside `within`."""
        body = b""
        async for chunk in self.request.stream():
            if len(body := body + chunk) > _LARGEST_FORM:
                raise ArgumentError("the form is too large")
        fields = _parsed(decode_text(self.request.scope["query_string"] + b"&" + body))
        self._fields = _parsed(fields.get("within", [""])[0]) | fields

    def require_write(self) -> None:
        """Refuse one who may only read."""
        if not self.may_write:
            raise PermissionError("This page is read-only for you.")

    def all(self, name: str) -> list[str]:
        """Each value of a field, once."""
        return list(dict.fromkeys(self._fields.get(name, ())))

    def get(self, name: str) -> str | None:
        """A field, or None if it is missing or empty."""
        return next(iter(self.all(name)), None)

    def __getitem__(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise ArgumentError(f"no {name} was given")
        return value

    def number(self, name: str, most: float = 1e14) -> int:
        """A field that is a whole number, or 0 if it is missing."""
        text = self.get(name) or "0"
        if (number := int(text) if text.isdecimal() and len(text) < 20 else math.inf) > most:
            raise ArgumentError(f"{name} must be a whole number of up to {most:,.0f}")
        return int(number)


def _parsed(text: str) -> dict[str, list[str]]:
    return parse_qs(text, errors=TEXT_ERRORS)
