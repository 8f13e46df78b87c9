"""An async handler calls `time.sleep`, and the log points at that line.

python examples/blocking_call.py
"""

import time

import anyio

from headrace import Message, Router
from headrace.middlewares import SlowLog, stage
from headrace.plugins import LoopMonitor
from headrace.pubsub.memory import MemoryPubSub


async def greet(name: str) -> None:
    with stage("profile"):
        await anyio.sleep(0.05)
    with stage("render"):
        time.sleep(1)  # Every other handler in the process waits for this.
    print(f"Hello, {name}.")


async def main() -> None:
    bus = MemoryPubSub()
    router = Router("greeter", bus)
    router.add_plugin(LoopMonitor())
    router.add_middleware(SlowLog(threshold=0.5))
    router.add_handler("greet", greet, topic="names")

    async with router:
        await bus.publish("names", Message("Ada"))
        await bus.join()


if __name__ == "__main__":
    anyio.run(main)
