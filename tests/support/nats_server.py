"""A real nats-server, with JetStream."""

from tests.support.ports import free_port
from tests.support.programs import provide
from tests.support.server import Server


class NatsServer(Server):
    """NATS on a free loopback port. `settings` are more lines for its configuration file."""

    ready_line = "Server is ready"

    def __init__(self, *settings: str) -> None:
        super().__init__()
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store = self.directory / "store"
        self._settings = settings

    def _prepare(self) -> list[str]:
        program = provide("nats-server", debian="nats-server", conda=None, also_in="usr/sbin")
        basics = [f"listen: 127.0.0.1:{self.port}", f'jetstream {{ store_dir: "{self.store}" }}']
        (config := self.directory / "nats.conf").write_text("\n".join([*basics, *self._settings]))
        return [program, "--config", str(config)]
