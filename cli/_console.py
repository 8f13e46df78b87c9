"""Where tables and progress bars are drawn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress

_UNLIMITED = 100_000


def output() -> Console:
    """Standard output. Only on a terminal is a table cut to fit."""
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED
    return console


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
