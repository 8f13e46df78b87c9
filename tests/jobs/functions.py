"""Jobs' functions that worker processes can import."""

import os
from pathlib import Path

import anyio

from headrace import Reject
from headrace.jobs import Job


def shout(text: str):
    if not text:
        raise Reject("nothing to shout")
    return float("inf") if text == "inf" else [text.upper(), os.getpid()]


async def report(path, job: Job) -> str:
    await job.progress(f"attempt {job.attempt}, after {[each.result for each in job.inputs]}")
    try:
        await anyio.sleep(600 if path else 0)
    finally:
        if path:
            Path(path).write_text(str(job.cancelled))
    return job.id


def crash_once(request, job: Job) -> int:
    if job.attempt == 1:
        os._exit(1)
    return job.attempt
