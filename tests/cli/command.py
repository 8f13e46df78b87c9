"""The `headrace` command as a subprocess."""

import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import until

HEADRACE = str(Path(sys.executable).with_name("headrace"))

_AS_USERS_HAVE_IT = {
    "TERM": "xterm",
    "COLUMNS": "120",
    "PYTHONUNBUFFERED": "",
    "PYTHONDONTWRITEBYTECODE": "",
}


class Command:
    """A process that has been started. On a `terminal`, both of its streams are in `out`."""

    def __init__(self, *command, cwd, env=None, terminal=False, **redirects):
        self._captured = [bytearray(), bytearray()]
        screen, tty = pty.openpty() if terminal else (None, subprocess.PIPE)
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | _AS_USERS_HAVE_IT | (env or {}),
            **{"stdin": subprocess.DEVNULL, "stdout": tty, "stderr": tty} | redirects,
        )
        if terminal:
            os.close(tty)
        streams = (
            [os.fdopen(screen, "rb")] if terminal else [self.process.stdout, self.process.stderr]
        )
        self._readers = [
            threading.Thread(target=_copy, args=pair, daemon=True)
            for pair in zip(streams, self._captured, strict=False)
            if pair[0]
        ]
        for reader in self._readers:
            reader.start()

    @property
    def out(self) -> str:
        return self._captured[0].decode(errors="replace")

    @property
    def err(self) -> str:
        return self._captured[1].decode(errors="replace")

    @property
    def status(self) -> int | None:
        return self.process.poll()

    @property
    def objects(self) -> list[dict]:
        """The whole lines of standard output, as JSON."""
        return list(map(json.loads, self.out.split("\n")[:-1]))

    def logged(self, text: str = "") -> list[dict]:
        """The log lines whose event mentions `text`."""
        lines = [json.loads(line) for line in self.err.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if text in line["event"]]

    async def said(self, text: str, times: int = 1) -> None:
        try:
            await until(lambda: (self.out + self.err).count(text) >= times, 40)
        except TimeoutError:
            raise AssertionError(f"it never said {text!r}:\n{self.out}\n{self.err}") from None

    async def ended(self, status: int = 0) -> "Command":
        """Wait until it and all its children have gone, and require the status."""
        await until(lambda: not any(reader.is_alive() for reader in self._readers), 60)
        assert self.process.wait() == status, self.out + self.err
        return self

    async def refused(self, status: int) -> str:
        """Require a failure that is told in one line, and return that."""
        [line] = (await self.ended(status)).err.splitlines()
        assert line.startswith("headrace: ")
        return line


def _copy(stream, captured: bytearray) -> None:
    with stream, suppress(OSError):  # A terminal ends with an error.
        while chunk := stream.read1():
            captured += chunk
