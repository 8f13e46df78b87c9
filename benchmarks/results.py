"""What a suite found, in a form that can be saved, so that suites can run at different times."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.rounds import Comparison


@dataclass(frozen=True)
class Result:
    """`is_full` is False after `--scale`, `--only` or `--cpu`, whose figures are not published."""

    suite: str
    title: str
    rounds: int
    machine: str
    versions: list[str]
    comparisons: list[Comparison]
    notes: list[str]
    is_full: bool


def load(path: Path) -> dict[str, Result]:
    results = msgspec.json.decode(path.read_bytes(), type=list[Result]) if path.exists() else []
    return {result.suite: result for result in results}


def save(result: Result, path: Path) -> None:
    """Replace this suite's result in the file, and keep the others."""
    lines = map(msgspec.json.encode, (load(path) | {result.suite: result}).values())
    path.write_bytes(b"[\n%b\n]\n" % b",\n".join(lines))
