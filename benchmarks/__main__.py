"""Run benchmark suites and print a table for each. The exit status is 1 if a trial fails."""

import argparse
import importlib
import os
import pkgutil
import sys
import time
from pathlib import Path

from benchmarks import machine, report, suites
from benchmarks.contender import BY_CPU
from benchmarks.environments import ROOT
from benchmarks.results import Result, load, save
from benchmarks.rounds import session

_SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
_USUAL = [name for name in _SUITES if not name.startswith("scaling")]
_PAGE, _PUBLISHED = ROOT / "docs" / "benchmarks.md", ROOT / "benchmarks" / "results.json"


def main() -> int:
    args = _arguments()
    session.scale, session.only = args.scale, args.only
    if args.cpu:
        os.environ[BY_CPU] = "1"
    results = list(load(args.json).values()) if args.load else []
    print(results[0].machine if results else machine.hardware())
    for result in results:
        print(report.section(result))
    for name in [] if args.load else _named(args.suite) or _USUAL:
        results.append(result := _run(name, args))
        print(report.section(result), flush=True)
        if args.json and result.comparisons:
            save(result, args.json)
        if args.publish:
            _publish()
    if args.load and args.publish:
        _publish()
    if args.chart:
        from benchmarks.chart import draw

        draw(results, args.chart)
    return int(session.failed)


def _run(name: str, args: argparse.Namespace) -> Result:
    """A suite that raises keeps the rows that it had finished."""
    print(f"\n{name}", file=sys.stderr)
    session.patience = 40 if name in _USUAL else 600
    began, title, versions, rows, session.notes = time.monotonic(), name, [], [], []
    try:
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        title, versions = suite.__doc__, list(machine.versions(suite.PACKAGES))
        for row in suite.run(args.rounds):
            rows.append(row)
    except Exception as error:
        session.leave_out(name, error)
    print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return Result(
        name, title, args.rounds, machine.hardware(), versions, rows, session.notes, _is_full(args)
    )


def _publish() -> None:
    _PAGE.write_text(report.with_figures(_PAGE.read_text(), load(_PUBLISHED)))


def _is_full(args: argparse.Namespace) -> bool:
    return args.scale == 1 and not args.only and not args.cpu


def _named(words: list[str]) -> list[str]:
    """A suite's name means that suite alone, and any other word all whose names begin with it."""
    found = ([w] if w in _SUITES else [n for n in _SUITES if n.startswith(w)] for w in words)
    return list(dict.fromkeys(name for names in found for name in names))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="*", help=f"any of {', '.join(_SUITES)} (default: all but scaling)")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--scale", type=float, default=1.0, help="times as many messages")
    add("--only", default="", metavar="TEXT", help="skip the work whose title lacks this")
    add("--cpu", action="store_true", help="go by the contender's processor time, not the clock")
    add("--json", type=Path, metavar="FILE", help="save the results, beside those of other suites")
    add("--publish", action="store_true", help=f"save to {_PUBLISHED.name}, and write {_PAGE.name}")
    add("--load", action="store_true", help="run nothing; use the saved results")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios against peers, as .svg or .png")
    args = parser.parse_args()
    if unknown := [word for word in args.suite if not _named([word])]:
        parser.error(f"no suite is called {unknown[0]!r}: choose from {', '.join(_SUITES)}")
    if args.rounds < 1 or not args.scale > 0:
        parser.error("--rounds and --scale must be more than 0")
    if args.publish and (args.json or not _is_full(args)):
        parser.error("--publish takes full runs only: leave out --json, --scale, --only and --cpu")
    if args.publish or (args.load and not args.json):
        args.json = _PUBLISHED
    if args.load and args.suite:
        parser.error("--load runs nothing: leave out the suites")
    if args.load and not args.json.is_file():
        parser.error(f"there is no file {args.json}")
    for path in filter(None, [args.json, args.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} for {path.name}")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error("the chart's name must end in .svg or .png")
    return args


if __name__ == "__main__":
    sys.exit(main())
