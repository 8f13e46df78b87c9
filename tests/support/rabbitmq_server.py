"""A real RabbitMQ, from conda-forge. Debian's is too old to let a call take an hour."""

import os
import subprocess
from pathlib import Path

from tests.support.ports import free_port
from tests.support.programs import provide_release
from tests.support.server import Server

# Erlang would start its port mapper as a daemon, which outlives the server's process group.
_START = 'epmd -address 127.0.0.1 -port "$ERL_EPMD_PORT" & exec "$0"'
_ERLANG = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none"


class RabbitServer(Server):
    """RabbitMQ, with all its ports on loopback. `settings` are more lines for rabbitmq.conf.

    Its timers tick often, so that consumer timeouts and queue counts take effect within a second.
    """

    ready_line = "Server startup complete"

    def __init__(self, *settings: str) -> None:
        super().__init__()
        self.port, self._mapper_port, self._cluster_port = free_port(), free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}"
        self._settings = settings

    def control(self, *arguments: str) -> str:
        """What `rabbitmqctl` prints."""
        command = self._command(self._program("rabbitmqctl"), "--silent", *arguments)
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=90)

    def _prepare(self) -> list[str]:
        basics = [
            f"listeners.tcp.1 = 127.0.0.1:{self.port}",
            "distribution.listener.interface = 127.0.0.1",
            "log.console = true",
            "log.file = false",
        ]
        (self.directory / "rabbitmq.conf").write_text("\n".join([*basics, *self._settings, ""]))
        ticks = "[{rabbit, [{channel_tick_interval, 500}, {quorum_tick_interval, 1000}]}]."
        (self.directory / "advanced.config").write_text(ticks)
        (self.directory / "plugins").write_text("[].")
        return self._command("/bin/sh", "-c", _START, self._program("rabbitmq-server"))

    def _command(self, *command: str) -> list[str]:
        environment = {
            "PATH": f"{_prefix() / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": self.directory,
            "LC_ALL": "C.UTF-8",
            "ERL_AFLAGS": _ERLANG,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self._mapper_port,
            "RABBITMQ_DIST_PORT": self._cluster_port,
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_CONFIG_FILE": self.directory / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.directory / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "plugins",
            "RABBITMQ_MNESIA_BASE": self.directory / "data",
            "RABBITMQ_LOG_BASE": self.directory,
            "RABBITMQ_PID_FILE": self.directory / "pid",
            # The start script then becomes the server, so that signals reach that.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        return ["env", *(f"{name}={value}" for name, value in environment.items()), *command]

    def _program(self, name: str) -> str:
        return str(_prefix() / "lib/rabbitmq/sbin" / name)


def _prefix() -> Path:
    return Path(provide_release("rabbitmq-server", "4.2")).parents[1]
