"""Events, dependencies and functions that a worker process can import."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from headrace import Depends, Message, event


@event("order.placed", key="order_id")
@dataclass
class Placed:
    order_id: int


def journal():
    raise AssertionError("a test must override this")


async def pool(path: Annotated[Path, Depends(journal, scope="router")]):
    with path.open("a", buffering=1) as file:
        print("opened", file=file)
        yield file
        print("closed", file=file)


def session(message: Message, file: Annotated[object, Depends(pool, scope="router")]):
    yield os.getpid()
    print("committed", message.key, file=file)


def place(event: Placed, pid: Annotated[int, Depends(session)]):
    return Placed(pid)
