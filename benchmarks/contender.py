"""A contender's process. It reads its work from standard input, and writes back the result.

A peer's environment runs this too, so it imports only what every environment has.
"""

import asyncio
import gc
import os
import pickle
import signal
import sys
import threading
import time

from benchmarks import heap

BY_CPU = "HEADRACE_BENCH_CPU"
"""Set when rates are for each second of processor time, and not of the clock."""
HELD = "HEADRACE_BENCH_HELD"
"""Set for the processes that are to start together."""


def now() -> float:
    """For a contender that times itself."""
    return time.process_time() if BY_CPU in os.environ else time.perf_counter()


def starting_line() -> None:
    """Call it after the imports, or a full collection lands in one trial or another by chance."""
    gc.collect()
    if os.environ.get(HELD):
        os.kill(os.getpid(), signal.SIGSTOP)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    heap.load()
    contender = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    async def report() -> None:
        pickle.dump(await contender(), results)
        results.flush()

    asyncio.run(report())


if __name__ == "__main__":
    _main()
