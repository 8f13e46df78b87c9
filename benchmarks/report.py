"""Results as Markdown that also reads well in a terminal."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from statistics import median

from redis import Redis

from benchmarks.results import Result
from benchmarks.rounds import Comparison, rounded
from tests.go.program import version_of
from tests.support import RedisServer
from tests.support.postgres_server import program

_HEADINGS = ["Scenario", "headrace", "Against", "Its figure", "Ratio (range)", "Target"]


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB; "
        f"{platform.system()}; {platform.python_implementation()} {platform.python_version()}"
    )


def versions(packages: Iterable[str]) -> str:
    return ", ".join(f"{package} {_version(package)}" for package in packages)


def _version(package: str) -> str:
    if package == "sqlite":
        return sqlite3.sqlite_version
    if package == "postgres":
        return subprocess.check_output([program("postgres"), "--version"], text=True).split()[2]
    if package == "go" or package.startswith("watermill"):
        return version_of(package)
    if package != "redis-server":
        return version(package)
    with RedisServer() as server, Redis.from_url(server.url) as client:
        return client.info("server")["redis_version"]


def section(result: Result) -> str:
    note = f"Medians of {result.rounds} paired rounds. {result.versions}."
    return f"\n## {result.title}\n\n{_table(result.comparisons)}\n\n{note}"


def _table(comparisons: Iterable[Comparison]) -> str:
    rows = [_HEADINGS, *map(_cells, comparisons)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(row: Comparison) -> list[str]:
    bounds = {">=": row.at_least, "<=": row.at_most}
    target = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
    return [
        row.scenario,
        f"{rounded(median(row.ours))} {row.unit}",
        *(_other_side(row) if row.theirs else ["", "", ""]),
        target and f"{target}: {'MISSED' if row.missed else 'met'}",
    ]


def _other_side(row: Comparison) -> list[str]:
    ratios = row.ratios
    return [
        row.against,
        f"{rounded(median(row.theirs))} {row.unit}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]
