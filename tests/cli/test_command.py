import os
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from headrace.cli._commands import headrace as root
from tests.cli.command import Command
from tests.support import RedisServer
from tests.support.ports import free_port

pytestmark = pytest.mark.anyio

TOPS = {name: root.get_command(None, name) for name in root.list_commands(None)}
COMMANDS = {
    f"{group} {name}".strip(): command
    for group, top in TOPS.items()
    for name, command in getattr(top, "commands", {"": top}).items()
}


def test_every_command_and_flag_is_in_the_manual(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "cli.md").read_text()
    for name, command in COMMANDS.items():
        flags = {p.opts[0] for p in command.params if p.opts[0].startswith("-")}
        [synopsis] = re.findall(rf"^headrace {name} +(?:URL|MODULE).*$", manual, re.MULTILINE)
        assert set(re.findall(r"--[a-z-]+", synopsis)) == flags - {"--json"}, name


async def test_a_quick_command_imports_no_other(tmp_path):
    code = (
        "import sys; from headrace.cli._commands import headrace; "
        "headrace.get_command(None, 'publish'); print(*sys.modules)"
    )
    modules = set((await Command(sys.executable, "-c", code, cwd=tmp_path).ended()).out.split())
    assert "headrace.cli._publish" in modules
    assert not modules & {"headrace.jobs", "headrace.plugins", "starlette", "rich.progress"}


@pytest.mark.parametrize("words", [[], ["run"], ["poison"], ["poison", "requeue"]])
async def test_there_is_help_at_every_level(headrace, words):
    command = await headrace(*words, "--help").ended()
    assert command.out.startswith(" ".join(["Usage: headrace", *words]))


async def test_it_runs_as_a_module(tmp_path):
    command = Command(sys.executable, "-m", "headrace.cli", "--version", cwd=tmp_path)
    assert (await command.ended()).out == f"headrace {version('headrace')}\n"


async def test_without_the_extra_one_line_names_it(tmp_path):
    code = "import sys; sys.modules['click'] = None; from headrace.cli import main; main()"
    assert "headrace[cli]" in await Command(sys.executable, "-c", code, cwd=tmp_path).refused(1)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["tial"], "No such command"),
        (["tail", "memory://"], "Missing argument 'TOPIC'"),
        (["tail", "memory://", "orders"], "inside one process"),
        (["tail", "unix://:hunter2@/absent?nonsense=1", "orders"], "write redis://[user:"),
        (["tail", "memory://", ""], "not empty"),
        (["tail", "orders", "unix://:hunter2@/absent"], "must begin with"),
        (["tail", "memory://", "orders", "unix://:hunter2@/absent"], "extra argument"),
        (["tail", "memory://", "t", "unix:///a,unix://:hunter2@/b"], "unix:///a,unix://:***@/b"),
        (["tail", "memory://", "t", "--since", "1h", "--until", "2h"], "must be earlier"),
        (["tail", "memory://", "t", "--since", "99999999999d"], "is no time"),
        (["seek", "memory://", "t", "--group", "g", "--to", "20260101"], "is no time"),
        (["publish", "memory://", "orders", "x", "--metadata", "a"], "NAME=VALUE"),
        (["publish", "memory://", "orders", "--file", "absent"], "does not exist"),
        (["poison", "drop", "memory://", "poison"], "either IDs or --all"),
    ],
)
async def test_a_mistake_gets_one_line(headrace, words, complaint):
    line = await headrace(*words).refused(2)
    assert complaint in line
    assert "hunter2" not in line


@pytest.mark.parametrize("scheme", ["redis", "kafka"])
async def test_a_broker_out_of_reach_is_named_without_its_password(headrace, scheme):
    address = f"127.0.0.1:{free_port()}"
    line = await headrace("stats", f"{scheme}://ada:hunter2@{address}").refused(3)
    assert address in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    "words",
    ["tail URL t", "stats URL", "stuck URL t", "poison list URL t", "seek URL t --group g --to 1h"],
)
async def test_a_mistyped_sqlite_path_is_told_and_not_made(headrace, tmp_path, words):
    line = await headrace(*words.replace("URL", "sqlite:///typo.db").split()).refused(3)
    assert "typo.db': check the path" in line
    assert list(tmp_path.iterdir()) == []


async def test_a_database_that_headrace_never_used_gets_no_tables(headrace, postgres_url, tmp_path):
    (tmp_path / "other.db").touch()
    for url in (postgres_url, postgres_url, "sqlite:///other.db"):
        assert "has no tables of headrace" in await headrace("stats", url).refused(3)
    assert (tmp_path / "other.db").read_bytes() == b""


async def test_a_wrong_password_is_told_as_such(headrace):
    with RedisServer(password="right") as server:
        line = await headrace("tail", server.url.replace("right", "hunter2"), "t").refused(3)
    assert "refused the login" in line
    assert "hunter2" not in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
async def test_a_full_disk_gets_one_line(headrace, redis_url, topic):
    with Path("/dev/full").open("wb") as full:
        command = headrace("publish", redis_url, topic, "x", stdout=full)
    assert "No space left" in await command.refused(1)


async def test_a_reader_that_has_gone_gets_no_complaint(headrace, redis_url, topic):
    reader, writer = os.pipe()
    os.close(reader)
    command = headrace("publish", redis_url, topic, "x", stdout=writer)
    os.close(writer)
    assert (await command.ended(1)).err == ""
