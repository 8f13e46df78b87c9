"""What a suite found, in a form that can be saved, so that suites can run at different times."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.rounds import Comparison


@dataclass(frozen=True)
class Result:
    suite: str
    title: str
    rounds: int
    machine: str
    versions: str
    comparisons: list[Comparison]


def save(results: list[Result], path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def load(paths: Iterable[Path]) -> list[Result]:
    """The results in these files. Of a suite that is there twice, the later one counts."""
    decode = msgspec.json.Decoder(list[Result]).decode
    latest = {result.suite: result for path in paths for result in decode(path.read_bytes())}
    return list(latest.values())
