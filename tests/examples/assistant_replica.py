"""The assistant as a process whose provider notes each bill in a file that all replicas share."""

import os
import sys
from pathlib import Path

import anyio

from examples.assistant.bot import Settings, assistant
from examples.assistant.provider import Provider
from headrace.pubsub import from_url


class Billing(Provider):
    """While the file `hang-<pid>` exists, a summary never ends."""

    def __init__(self, folder):
        super().__init__(word_time=0.1, batch_time=2.0)
        self._ledger = os.open(folder / "bills", os.O_WRONLY | os.O_APPEND)
        self._hang = folder / f"hang-{os.getpid()}"

    async def bill(self, service, subject):
        hangs = subject.startswith("Summarize") and self._hang.exists()
        os.write(self._ledger, f"{os.getpid()} {service} {subject.split()[-1]}\n".encode())
        if hangs:
            await anyio.sleep_forever()


async def main(token, api_url, url, folder):
    settings = Settings(token, api_url, quiet_seconds=0.05, poll_seconds=0.5)
    router = assistant(settings, from_url(url, lease=4), Billing(folder))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(router.run)
        await router.wait_running()
        (folder / f"running-{os.getpid()}").touch()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:4], Path(sys.argv[4]))
