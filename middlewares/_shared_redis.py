"""The Redis in which a middleware keeps what several processes share."""

from functools import partial
from typing import Any

from headrace import BrokerError, RetryLater
from headrace.backend import retry
from headrace.lowlevel import HandlerContext


class SharedRedis:
    """Runs scripts that are safe to repeat. Its connections go when the last user leaves."""

    def __init__(self, url_or_client: Any, owner: str) -> None:
        from headrace.pubsub.redis import RedisPubSub  # only now, since it needs its extra

        self._connect = partial(RedisPubSub, url_or_client)
        self._redis = self._connect()
        self._owner = owner
        self._users = 0

    async def __aenter__(self) -> None:
        self._users += 1

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            used, self._redis = self._redis, self._connect()
            await used.aclose()

    async def run(self, context: HandlerContext, script: str, key: str, *values: str | int) -> int:
        """The script's result. An outage is waited out, unless the handler begins to stop."""

        def failed(error: BrokerError, _failures: int) -> None:
            context.log.warning(f"{self._owner} is waiting for its Redis", error=str(error))
            if context.stopping:
                raise RetryLater(0)

        return await retry(partial(self.run_once, script, key, *values), failed)

    async def run_once(self, script: str, key: str, *values: str | int) -> int:
        """The script's result. Raises `BrokerError`."""
        return int(await self._redis.run_script(script, [key], *values))
