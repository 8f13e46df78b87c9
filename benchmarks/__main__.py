"""Run benchmark suites and print a table for each. The exit status is 1 if a target is missed."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report, suites
from benchmarks.results import Result, load, save
from tests.go.program import GoMissing

_SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def main() -> int:
    args = _arguments()
    results = []
    for result in load(args.load) if args.load else _run(args.suite, args.rounds):
        if not results or result.machine != results[-1].machine:
            print(result.machine)
        print(report.section(result), flush=True)
        results.append(result)
        if args.json:
            save(results, args.json)  # Each time, so that a suite that fails costs only itself.
    if args.chart:
        from benchmarks.chart import draw

        draw(results, args.chart)
    return int(any(row.missed for result in results for row in result.comparisons))


def _run(starts: list[str], rounds: int) -> Iterator[Result]:
    for name in _beginning_with(*starts) or _SUITES:
        print(f"\n{name}", file=sys.stderr)
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        try:
            comparisons = list(suite.run(rounds))
        except GoMissing as reason:
            print(f"\n{reason}, so {name} is left out.", flush=True)
            continue
        versions = report.versions(suite.PACKAGES)
        yield Result(name, suite.__doc__, rounds, report.machine(), versions, comparisons)


def _beginning_with(*starts: str) -> list[str]:
    return [name for name in _SUITES if name.startswith(starts)]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="*", help=f"any of {', '.join(_SUITES)}, or a start of some (default: all)")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--load", type=Path, nargs="+", metavar="FILE", help="show saved results, and run nothing")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios against peers, as .svg or .png")
    args = parser.parse_args()
    if unknown := [start for start in args.suite if not _beginning_with(start)]:
        parser.error(f"no suite is called {unknown[0]!r}: choose from {', '.join(_SUITES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.load and args.suite:
        parser.error("--load runs nothing: leave out the suites")
    if missing := [path for path in args.load or () if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    for path in filter(None, [args.json, args.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error("the chart's name must end in .svg or .png")
    return args


if __name__ == "__main__":
    sys.exit(main())
