"""Run a two-stage pipeline, or a queue of jobs, under faults, and check what came of it."""

import argparse
import shutil
import sys
import tempfile
import time
import traceback
from itertools import product
from pathlib import Path

from tests.chaos import record
from tests.chaos.checker import check
from tests.chaos.job_checker import check_jobs
from tests.chaos.report import report, with_figures
from tests.chaos.run import Plan, run
from tests.chaos.targets import TARGETS

_PAGE = Path(__file__).parents[2] / "docs" / "chaos.md"
_SIZES = {
    "redis-failover": {"faults": 20},
    "postgres-failover": {"faults": 20},
    "kafka-failing-keys": {"faults": 6},
    "redis-jobs": {"faults": 18, "messages": 20_000},
    "postgres-jobs": {"faults": 18, "messages": 20_000},
}
# Each fault of a Kafka cluster takes half a minute, so that has a shorter run of its own.
_USUAL = [
    *((backend, "async") for backend in TARGETS if backend != "kafka-cluster"),
    *product(["redis", "kafka", "postgres"], ["def", "batches"]),
]


def main() -> int:
    options = vars(_parser().parse_args())
    backends, handlers = options.pop("backend", None), options.pop("handler", None)
    keep, publish = options.pop("keep", False), options.pop("publish", False)
    if recorded := options.pop("check", None):
        return 0 if _judge(recorded, publish) else 1
    runs = [run for run in _USUAL if run[1] in (handlers or run)]
    if backends:
        runs = product(backends, handlers or ["async"])
    plans = [Plan(*run, **_SIZES.get(run[0], {}) | options) for run in runs]
    passed = [_try(plan, keep, publish) for plan in plans]
    return 0 if all(passed) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--backend", nargs="+", choices=TARGETS)
    add("--handler", nargs="+", choices=["async", "def", "batches"])
    add("--seed", type=int)
    add("--messages", type=_count)
    add("--faults", type=_count)
    add("--kinds", nargs="+", metavar="KIND")
    add("--restarts", type=_count, help="about how many restart the broker")
    add("--time-limit", type=_count, help="seconds for each run")
    add("--publish", action="store_true", help=f"write each run's figures to {_PAGE.name}")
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


def _try(plan: Plan, keep: bool, publish: bool) -> bool:
    directory = Path(tempfile.mkdtemp(prefix=f"chaos-{plan.backend}-{plan.seed}-"))
    print(f"recording in {directory}", file=sys.stderr)
    began = time.time()

    def show(fault: record.Fault) -> None:
        print(f"{fault.began - began:6.1f} s  {fault.kind} {fault.stage or ''}", file=sys.stderr)

    try:
        run(plan, directory, show)
    except Exception:
        traceback.print_exc()
        print(f"{plan.backend}: FAILED to run; what there is of it is in {directory}", flush=True)
        return False
    passed = _judge(directory, publish)
    print(f"  took {time.time() - began:.0f} s", flush=True)
    if passed and not keep:
        shutil.rmtree(directory)
    else:
        print(f"  the record and the workers' logs are in {directory}", flush=True)
    return passed


def _judge(directory: Path, publish: bool) -> bool:
    judge = check_jobs if record.setup_of(directory).handler == record.JOBS else check
    verdict = judge(record.read(directory))
    if publish:
        _PAGE.write_text(with_figures(_PAGE.read_text(), verdict))
    print(report(verdict))
    return verdict.passed


if __name__ == "__main__":
    sys.exit(main())
