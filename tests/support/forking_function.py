"""A handler function whose worker process forks and is then killed."""

import os
import signal
import time

from headrace import Message


def fork_and_die(message: Message):
    if message.attempt > 1:
        return b"second time"
    if not os.fork():  # The child keeps the worker's pipes open.
        time.sleep(30)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)
    return None
