"""The tutorial's commands, taken from the page, print what the page shows."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from tests.cli.command import HEADRACE, Command
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
QUICKER = {'shop.db")': 'shop.db", lease=5)', "sleep(0.5)": "sleep(0.05)"}
REPEATED = ("headrace stuck", "headrace stats")  # The reader is told to wait for their output.


def shows(output: str, expected: list[str]) -> bool:
    """Whether the lines appear in this order. `...` stands for anything, and spacing is free."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(re.escape(part.strip()) for part in e.split("...")) for e in expected)
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


class Terminals:
    """The service runs in the first, and every other command in the second."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.service, self.started = folder, None, []

    async def enter(self, line: str, expected: list[str]) -> None:
        if line.startswith("headrace run"):
            await self.press_ctrl_c()
            self.service = service = self._start(f"exec {line}", terminal=True)
            await until(lambda: shows(self._log(), expected) or service.status is not None, 120)
            assert service.status is None, service.out
            return
        if line.startswith("kill"):
            working = await until(lambda: re.search(r"process (\d+) invoiced", self._log()), 120)
            await until(lambda: f"pid={working[1]}" in self._log())
            line = line.replace("4242", working[1])
        output = (await self._start(line).ended()).out
        with anyio.move_on_after(180):
            while line.startswith(REPEATED) and not shows(output, expected):
                output = (await self._start(line).ended()).out
        assert shows(output, expected), f"$ {line}\n{output}"

    async def press_ctrl_c(self) -> None:
        if self.service:
            os.killpg(self.service.process.pid, signal.SIGINT)
            await self.service.ended()

    def _log(self) -> str:
        return re.sub(r"\x1b\[[\d;]*m", "", self.service.out)

    def _start(self, line: str, **options) -> Command:
        env = {"PATH": f"{Path(HEADRACE).parent}{os.pathsep}{os.environ['PATH']}"}
        command = Command("sh", "-c", line, cwd=self.folder, env=env, process_group=0, **options)
        self.started.append(command)
        return command


@pytest.fixture
def terminals(tmp_path):
    yield (terminals := Terminals(tmp_path))
    for command in terminals.started:
        if command.status is None:
            with suppress(ProcessLookupError):
                os.killpg(command.process.pid, signal.SIGKILL)
            command.process.wait()


async def test_the_tutorial_works_as_written(terminals, tmp_path):
    page, program = PAGE.read_text().replace("pid=4242", "pid="), ""
    for slow, quick in QUICKER.items():
        assert slow in page
        page = page.replace(slow, quick)
    for language, block in re.findall(r"(?ms)^```(python|console)\n(.*?)^```", page):
        if language == "python":
            (tmp_path / "shop.py").write_text(program := program + block)
            continue
        for step in re.split(r"(?m)^\$ ", block)[1:]:
            line, *expected = step.splitlines()
            await terminals.enter(line, expected)
    await terminals.press_ctrl_c()
