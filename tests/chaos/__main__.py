"""Send messages through a two-stage pipeline under faults, and check what came of it."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos import record
from tests.chaos.checker import check
from tests.chaos.report import report
from tests.chaos.run import Plan, run
from tests.chaos.targets import TARGETS


def main() -> int:
    options = vars(_parser().parse_args())
    backends, keep, recorded = options.pop("backend"), options.pop("keep"), options.pop("check")
    if recorded:
        return 0 if _judge(recorded) else 1
    passed = [_try(Plan(backend, **options), keep) for backend in backends]
    return 0 if all(passed) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    # Each fault of a Kafka cluster takes half a minute, so that has a shorter run of its own.
    usual = [name for name in TARGETS if name != "kafka-cluster"]
    add("--backend", nargs="+", choices=TARGETS, default=usual)
    add("--seed", type=int, default=Plan.seed)
    add("--messages", type=_count, default=Plan.messages)
    add("--faults", type=_count, default=Plan.faults)
    add("--kinds", nargs="+", default=Plan.kinds, metavar="KIND")
    add("--restarts", type=_count, default=Plan.restarts, help="about how many restart the broker")
    add("--time-limit", type=_count, default=Plan.time_limit, help="seconds for each backend")
    add("--ack-early", action="store_true", help="break the router, to see the checker fail")
    add("--keep", action="store_true", help="keep the record of a run that passes, too")
    add("--check", type=_record, metavar="DIRECTORY", help="run nothing; judge a kept record")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _record(text: str) -> Path:
    if not Path(text, "run.jsonl").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no record of a run")
    return Path(text)


def _try(plan: Plan, keep: bool) -> bool:
    directory = Path(tempfile.mkdtemp(prefix=f"chaos-{plan.backend}-{plan.seed}-"))
    print(f"recording in {directory}", file=sys.stderr)
    began = time.time()

    def show(fault: record.Fault) -> None:
        print(f"{fault.began - began:6.1f} s  {fault.kind} {fault.stage or ''}", file=sys.stderr)

    run(plan, directory, show)
    passed = _judge(directory)
    print(f"  took {time.time() - began:.0f} s", flush=True)
    if passed and not keep:
        shutil.rmtree(directory)
    else:
        print(f"  the record and the workers' logs are in {directory}", flush=True)
    return passed


def _judge(directory: Path) -> bool:
    verdict = check(record.read(directory))
    print(report(verdict))
    return verdict.passed


if __name__ == "__main__":
    sys.exit(main())
