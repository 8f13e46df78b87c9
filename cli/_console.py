"""Tables and progress bars. rich is imported only to draw one, since that takes a while."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from headrace.lowlevel import printable

if TYPE_CHECKING:
    from rich.table import Table

_UNLIMITED = 100_000


def table_of(titles: Iterable[str], rows: Iterable[Sequence[str]]) -> Table:
    """A table whose cells are plain text, whatever markup they seem to hold.

    A title that begins with `<` or `>` is of a column that is never folded, and aligned so.
    """
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(
            title.lstrip("<>"),
            justify="right" if title[0] == ">" else "left",
            no_wrap=title[0] in "<>",
            overflow="fold",
        )
        for title in titles
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def print_table(titles: Iterable[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `table_of`. Only on a terminal is it cut to fit."""
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED
    console.print(table_of(titles, rows))


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, if that is a terminal. The function given advances it."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(
        *Progress.get_default_columns(),
        "{task.completed:,.0f}",
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
