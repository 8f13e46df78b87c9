import signal

import pytest

from headrace import Message
from headrace.pubsub import from_url
from tests.cli.topics import stored
from tests.support.ports import free_port
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


async def test_a_signal_lets_the_running_call_finish(run, url, bus, topic, tmp_path):
    await bus.publish(topic, Message("wait"))
    command = run("app:router", url=url)
    await command.said("began")
    command.process.send_signal(signal.SIGTERM)
    await command.said("draining")
    (tmp_path / "go").touch()

    await command.ended()
    await drained(bus, topic, f"{topic}.obey")
    [line] = command.logged("began")
    assert (line["level"], line["handler"], line["loop"]) == ("info", "obey", "uvloop")
    assert len(command.logged()) == len(command.err.splitlines())


@pytest.mark.parametrize("reference", ["app:plain", "app:with_signals"])
async def test_a_function_may_make_the_router_with_or_without_signals(run, reference):
    command = run(reference)
    await command.said("router running")
    command.process.send_signal(signal.SIGINT)
    assert len((await command.ended()).logged("draining")) == 1


async def test_it_runs_the_orders_example(headrace, own_redis, pytestconfig):
    examples, url = pytestconfig.rootpath / "examples", own_redis.url
    command = headrace("run", "orders:service", cwd=examples, env={"HEADRACE_URL": url})
    await headrace("publish", url, "orders", '{"id": 1, "customer": "ada", "cents": 100}').ended()
    async with from_url(url) as bus:
        [invoice] = await until(lambda: stored(bus, "invoices"))
    assert invoice.json()["cents_with_tax"] == 120
    command.process.terminate()
    await command.ended()


async def test_a_terminal_gets_readable_lines_with_no_locals_or_escapes(
    run, redis_url, redis_bus, topic
):
    await redis_bus.publish(topic, Message("fail", uuid="\x1b[9m"), Message("close"))
    out = (await run("app:router", url=redis_url, terminal=True).ended()).out
    assert "ValueError: 7" in out
    assert r"\x1b[9m" in out
    assert not any(text in out for text in ('"event"', "hunter2", "\x1b[9m"))


async def test_the_level_and_format_can_be_chosen_and_cover_other_libraries(
    run, redis_url, redis_bus, topic
):
    await redis_bus.publish(topic, Message("fail"), Message("close"))
    command = run("app:router", "--json", "--log-level", "WARNING", url=redis_url, terminal=True)
    lines = (await command.ended()).objects
    assert [line["event"] for line in lines] == ["from the standard library", "caught"]


async def test_a_fatal_error_is_logged_and_exits_non_zero(run):
    command = await run("app:router", url=f"redis://:hunter2@127.0.0.1:{free_port()}").ended(3)
    [line] = command.logged("router failed")
    assert "cannot be reached" in line["error"]
    assert "hunter2" not in command.err


async def test_a_stuck_thread_cannot_keep_the_process_alive(run, redis_url, redis_bus, topic):
    await redis_bus.publish(topic, Message())
    command = run("app:stuck", url=redis_url)
    await command.said("began")
    command.process.terminate()
    [line] = (await command.ended(1)).logged("router failed")
    assert "ran out of time" in line["error"]


@pytest.mark.parametrize(
    ("reference", "complaint"),
    [
        ("app.py", "module:name"),
        ("absent.app:router", "no module 'absent.app'"),
        ("app:ruoter", "did you mean app:router?"),
        ("app:VERSION", "is str, not a Router"),
        ("app:obey", "needs arguments"),
    ],
)
async def test_a_wrong_reference_gets_one_line(run, reference, complaint):
    assert complaint in await run(reference).refused(2)


async def test_an_error_in_the_program_keeps_its_traceback_but_not_a_password(run, tmp_path):
    (tmp_path / "broken.py").write_text("url = 'redis://:hunter2@127.0.0.1'; import absent")
    command = await run("broken:router").ended(1)
    assert 'broken.py", line 1' in command.err
    assert "hunter2" not in command.err


async def test_a_wrong_argument_in_the_program_is_located(run, tmp_path):
    (tmp_path / "broken.py").write_text("from headrace import Router\nrouter = Router('')")
    assert (await run("broken:router").refused(2)).endswith("broken.py:2")
