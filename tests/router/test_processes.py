import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import traceback

import anyio
import pytest

from headrace import Backoff, HeadraceError, Message, Reject, in_processes
from tests.support import process_functions as functions
from tests.support.marking_codec import MarkingCodec
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def outputs_of(router, bus, func, *inputs, **options):
    router.add_handler("h", func, topic="in", publish_to="out", redelivery=QUICKLY, **options)
    await bus.publish("in", *inputs)
    async with router:
        await bus.join()
    return bus.messages("out")


async def test_calls_spread_over_the_workers_and_keys_keep_their_order(router, bus):
    inputs = numbered(40, keys=4)
    inputs[0].metadata["a"] = "1"
    outputs = await outputs_of(router, bus, in_processes(functions.describe, workers=2), *inputs)
    results = [output.json() for output in outputs]
    assert len({pid for _, pid, _, _ in results} - {os.getpid()}) == 2
    assert min(results)[2:] == ["h", {"a": "1"}]
    for key in range(4):
        assert [m.json()[0] for m in outputs if m.key == f"k{key}"] == list(range(key, 40, 4))
    assert multiprocessing.active_children() == []


@asyncio_only
async def test_async_calls_run_side_by_side_in_one_worker(router, bus):
    await outputs_of(router, bus, in_processes(functions.meet, workers=1), *numbered(5))
    assert router.handlers["h"].stats().acked == 5


@asyncio_only
async def test_a_worker_imports_the_codec_before_any_call_is_timed(router, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEC_MARK", str(mark := tmp_path / "imported"))
    pool = in_processes(functions.describe, workers=1)
    router.add_handler("h", pool, topic="in", publish_to="out", codec=MarkingCodec())
    async with router:
        assert mark.exists()


@asyncio_only
async def test_it_works_as_a_decorator(router, bus):
    assert numbers(await outputs_of(router, bus, functions.decorated, Message("3"))) == [-3]


@asyncio_only
async def test_an_error_crosses_with_its_type_and_traceback(router, bus):
    with pytest.raises(Reject, match="no") as caught:
        await outputs_of(router, bus, in_processes(functions.misbehave, 1), Message("reject"))
    assert 'raise Reject("no")' in "".join(traceback.format_exception(caught.value))


@asyncio_only
@pytest.mark.parametrize(
    ("how", "last_error"),
    [
        ("unpicklable", "1 and 2"),
        ("die", "status 3"),
        ("nack", "None"),
        ("hang", "TimeoutError"),
        ("block", "TimeoutError"),
    ],
)
async def test_a_call_that_goes_wrong_is_retried(router, bus, how, last_error):
    def impatient(handle):
        async def wrapped(message):
            with anyio.fail_after(0.1 if how in ("hang", "block") and message.attempt == 1 else 60):
                return await handle(message)

        return wrapped

    func = in_processes(functions.misbehave, workers=1)
    (output,) = await outputs_of(router, bus, func, Message(how), middlewares=[impatient])
    assert last_error in output.payload.decode()


@asyncio_only
async def test_a_message_that_kills_its_worker_costs_the_others_there_no_attempt(router, bus):
    func, never = in_processes(functions.crash_on_zero, workers=1), Backoff(600, 600)
    handler = router.add_handler("h", func, topic="in", publish_to="out", redelivery=never)
    await bus.publish("in", *numbered(5))
    async with router:
        await until(lambda: (handler.stats().acked, handler.stats().nacked) == (4, 1), timeout=60)


@asyncio_only
async def test_a_program_that_a_worker_starts_still_obeys_signals(router, bus):
    func = in_processes(functions.terminate_a_child, workers=1)
    assert numbers(await outputs_of(router, bus, func, Message())) == [-signal.SIGTERM]


@asyncio_only
async def test_a_function_that_cannot_be_imported_is_refused_at_start(router):
    router.add_handler("h", in_processes(lambda message: None), topic="in")
    with pytest.raises(HeadraceError, match=r"cannot import .*lambda.* top level"):
        await router.run()


@asyncio_only
async def test_so_is_one_that_only_this_process_has(router, monkeypatch):
    def late(message): ...

    late.__module__, late.__qualname__ = functions.__name__, "late"
    monkeypatch.setattr(functions, "late", late, raising=False)
    router.add_handler("h", in_processes(late, workers=1), topic="in")
    with pytest.raises(HeadraceError, match=r"AttributeError.*late"):
        await router.run()
    assert multiprocessing.active_children() == []


@pytest.fixture
def service(tmp_path):
    """A script whose one worker is in mid-call, and that worker's pid."""
    script = tmp_path / "service.py"
    script.write_text(
        textwrap.dedent("""
        import os, pathlib, sys, time, anyio
        from headrace import Message, Router, in_processes
        from headrace.plugins import SignalsHandler
        from headrace.pubsub.memory import MemoryPubSub

        async def block(message):
            print(os.getpid(), file=sys.stderr, flush=True)
            while not pathlib.Path("finish").exists():
                time.sleep(0.01)

        async def main():
            router = Router("r", bus := MemoryPubSub())
            router.add_plugin(SignalsHandler())
            handler = router.add_handler("h", in_processes(block, workers=1), topic="in")
            await bus.publish("in", Message())
            await router.run()
            print(handler.stats())

        if __name__ == "__main__":
            anyio.run(main)
        """)
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, process_group=0, **pipes) as run:
        yield run, int(run.stderr.readline())
        run.kill()


def test_ctrl_c_drains_through_the_parent(service, tmp_path):
    parent, _ = service
    os.killpg(parent.pid, signal.SIGINT)
    next(line for line in parent.stdout if "draining" in line)
    (tmp_path / "finish").touch()
    output, errors = parent.communicate()
    assert (parent.returncode, errors) == (0, "")
    assert "acked=1, nacked=0" in output


@asyncio_only
async def test_no_worker_outlives_a_killed_parent(service):
    parent, pid = service
    parent.kill()

    def gone():
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        return state.strip()[:1] in (b"", b"Z")

    await until(gone)
