"""Where tables and progress bars are drawn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from headrace.cli._text import printable

_UNLIMITED = 100_000


def output() -> Console:
    """Standard output. Only on a terminal is a table cut to fit."""
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED
    return console


def table_of(columns: Iterable[Column], rows: Iterable[Sequence[str]]) -> Table:
    """A table whose cells are plain text, whatever markup they seem to hold."""
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, if that is a terminal. The function given advances it."""
    if not (console := Console(stderr=True)).is_terminal:
        yield lambda _: None
        return
    bar = Progress(
        *Progress.get_default_columns(),
        "{task.completed:,.0f}",
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
