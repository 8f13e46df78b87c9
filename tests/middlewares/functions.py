"""Handler functions that several tests use."""

import math

from headrace import Backoff

AT_ONCE = Backoff(0, 0)


class Flaky:
    """Fails its first `failures` calls, and by default all of them."""

    def __init__(self, failures=math.inf, error=None):
        self.failures = failures
        self.error = error
        self.calls = []

    async def __call__(self, message):
        self.calls.append(message)
        if len(self.calls) <= self.failures:
            raise self.error or ConnectionError("down for now")

    @property
    def payloads(self):
        return [message.payload.decode() for message in self.calls]
