"""Run benchmark suites and print a table for each. The exit status is 1 if a target is missed."""

import argparse
import importlib
import pkgutil
import sys

from benchmarks import report, suites


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suite", nargs="*", help=f"any of {', '.join(known)}, or the start of some (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := [start for start in args.suite if not any(n.startswith(start) for n in known)]:
        parser.error(f"no suite is called {unknown[0]!r}: choose from {', '.join(known)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(report.machine())
    missed = False
    for name in (name for name in known if name.startswith(tuple(args.suite) or "")):
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        print(f"\n## {suite.__doc__}\n", flush=True)
        comparisons = list(suite.run(args.rounds))
        print(report.table(comparisons))
        print(f"\nMedians of {args.rounds} paired rounds. {report.versions(suite.PACKAGES)}.")
        missed |= any(comparison.missed for comparison in comparisons)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
