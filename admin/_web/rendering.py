"""Templates. Every value that one prints is masked and escaped, unless it is our own markup."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from headrace.admin import text
from headrace.admin._web.visit import Visit, href, query
from headrace.backend import decode_text
from headrace.lowlevel import escaped, printable

_LONGEST_SHOWN = 50_000
_LONGEST_SECRET = 2500


def render(template: str, visit: Visit, **values: Any) -> str:
    """A whole page."""
    server = getattr(visit.admin.bus, "server_address", "")
    page = _templates.get_template(f"{template}.html")
    return page.render(visit=visit, may_write=visit.may_write, server=server, **values)


def compile_templates() -> None:
    """Do now what the first request for each page would wait for."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def shown(value: str) -> str:
    """Text as the page shows it."""
    return printable(value, keep="\n\t")


def _finalize(value: object) -> object:
    if isinstance(value, Markup):
        return value
    return text.NOTHING if value is None else shown(str(value))


def _cut(value: str | bytes | None, length: int = 120) -> str | None:
    """Masked first, since half of a URL would not be known for one."""
    if not value:
        return None
    start = value[: length + _LONGEST_SECRET]
    masked = shown(start if isinstance(start, str) else decode_text(start))
    return masked[:length] + "…" if len(masked) > length or len(value) > len(start) else masked


def _unless_secret(value: str | None) -> str | None:
    """For a link, which is not masked."""
    return value if value and printable(value) == escaped(value) else None


def _masked(metadata: dict[str, str]) -> list[tuple[str, str]]:
    """A secret that only its name gives away would not be known for one in a cell of its own."""
    return [(n, v if _unless_secret(f"{n}=value") else "***") for n, v in metadata.items()]


def _laid_out(value: object) -> str | None:
    """A payload or a decoded value, with JSON indented."""
    payload = value if isinstance(value, bytes) else msgspec.json.encode(value, enc_hook=str)
    if len(payload) <= _LONGEST_SHOWN:
        with suppress(msgspec.DecodeError, RecursionError):
            payload = msgspec.json.format(payload)
    return _cut(payload, _LONGEST_SHOWN)


def _number(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.1f}" if 0 < value < 10 and value % 1 else f"{value:,.0f}"


def _time(value: float | datetime | None) -> str:
    return text.local_time(value.timestamp() if isinstance(value, datetime) else value)


def _points(values: Sequence[float | None]) -> str:
    """A line in a box of 100 by 24, with 0 at the bottom."""
    known = [value for value in values if value is not None] or [0]
    known *= 2 if len(known) == 1 else 1
    top, step = max(known) or 1, 100 / (len(known) - 1)
    return " ".join(f"{n * step:.1f},{22 - 20 * value / top:.1f}" for n, value in enumerate(known))


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_finalize,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"href": href, "within": lambda **fields: Markup.escape(query(**fields))}
_templates.filters |= {
    "counted": text.counted,
    "cut": _cut,
    "duration": text.duration,
    "laid_out": _laid_out,
    "masked": _masked,
    "number": _number,
    "points": _points,
    "time": _time,
    "unless_secret": _unless_secret,
}
