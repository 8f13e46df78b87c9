"""What a worker is told, as JSON in its only argument."""

from contextlib import suppress
from pathlib import Path

import anyio
import msgspec


class Orders(msgspec.Struct):
    name: str
    stage: str
    url: str
    options: dict[str, float]
    delay_url: str | None
    directory: str
    messages: int
    seed: int
    ack_early: bool
    handler: str

    @property
    def outage(self) -> Path:
        """While this folder exists, many of the stage's keys fail, and each leaves a file there."""
        return Path(self.directory, f"{self.stage}.outage")

    @property
    def hold(self) -> Path:
        """While this folder exists, the worker's calls run on, and each leaves a file there."""
        return Path(self.directory, f"{self.name}.hold")

    async def wait_while_held(self, number: int) -> None:
        with suppress(FileNotFoundError):
            while True:
                (self.hold / str(number)).touch()
                await anyio.sleep(0.04)
