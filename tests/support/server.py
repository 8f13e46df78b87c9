"""The life of a server process: start, stop, crash, hang."""

import signal
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Self

# The watchdog leads the server's process group, and kills it when its input ends. That happens
# however this process dies, SIGKILL included. An orphaned group with a frozen member is sent
# SIGHUP, which must not get the watchdog first.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP; read _; kill -KILL 0"]
_PATIENCE = 90.0


class Server(ABC):
    """Runs inside a `with` block, in a temporary directory, and never outlives this process."""

    ready_line: ClassVar[str]
    """What the server logs once it serves. An open port could be another's, or still loading."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="headrace-")
        self.directory = Path(self._temporary.name)
        self.log = self.directory / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> list[str]:
        """Put in place whatever the server needs, and return the command that runs it."""

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._temporary.cleanup()

    def start(self) -> None:
        """Return once it serves. A restart keeps the ports and the directory."""
        if self._process:
            raise RuntimeError(f"{type(self).__name__} is running: stop or kill it first")
        command = self._prepare()
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._watchdog.pid,
            )
        self._wait_until_ready(self._process)

    def stop(self) -> None:
        """Shut down in good order."""
        if self._process:
            self.thaw()
            self._process.terminate()
            self._process.wait(_PATIENCE)
        self.kill()

    def kill(self) -> None:
        """Crash, by SIGKILL."""
        if self._watchdog:
            self._watchdog.communicate()
        if self._process:
            self._process.wait()
        self._process = self._watchdog = None

    def freeze(self) -> None:
        """Hang until `thaw`: connections stay open, and nothing answers."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if not self._process:
            raise RuntimeError(f"{type(self).__name__} is not running")
        self._process.send_signal(number)

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self.ready_line.lower() not in (log := self.log.read_text(errors="replace")).lower():
            if (status := process.poll()) is not None or time.monotonic() > deadline:
                self.kill()
                why = f"it ended with status {status}"
                if status is None:
                    why = f"waited {_PATIENCE:g} s for it to log {self.ready_line!r}"
                raise RuntimeError(f"{type(self).__name__} did not start: {why}\n{log[-4000:]}")
            time.sleep(0.01)
