"""The Redis in which a middleware keeps what several processes share."""

from functools import partial
from typing import Any

from headrace import BrokerError, RetryLater
from headrace.backend import retry
from headrace.lowlevel import HandlerContext

# These are faults of configuration, which no wait would mend.
_REFUSALS = ("refused the login", "NOPERM")


class SharedRedis:
    """Runs scripts that are safe to repeat. Its connections go when the last user leaves.

    Entering it raises `BrokerError` if Redis refuses the login, or a script on `sample_keys`.
    """

    def __init__(self, url_or_client: Any, owner: str, *sample_keys: str) -> None:
        from headrace.pubsub.redis import RedisPubSub  # only now, since it needs its extra

        self._connect = partial(RedisPubSub, url_or_client)
        self._redis = self._connect()
        self._owner = owner
        self._sample_keys = sample_keys
        self._users = 0

    async def __aenter__(self) -> None:
        async with self._connect() as trial:
            try:
                await trial.run_script("return 0", self._sample_keys)
            except BrokerError as error:
                self._raise_if_refused(error)
        self._users += 1

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            used, self._redis = self._redis, self._connect()
            await used.aclose()

    async def run(
        self, context: HandlerContext, script: str, keys: list[str], *values: str | int
    ) -> int:
        """The script's result. An outage is waited out, unless the handler begins to stop."""

        def failed(error: BrokerError, _failures: int) -> None:
            if not self._users:  # Nothing has entered it, so the login has not been checked.
                self._raise_if_refused(error)
            context.log.warning(f"{self._owner} is waiting for its Redis", error=str(error))
            if context.stopping:
                raise RetryLater(0)

        return await retry(partial(self.run_once, script, keys, *values), failed)

    async def run_once(self, script: str, keys: list[str], *values: str | int) -> int:
        """The script's result. Raises `BrokerError`."""
        return int(await self._redis.run_script(script, keys, *values))

    def _raise_if_refused(self, error: BrokerError) -> None:
        if any(sign in str(error) for sign in _REFUSALS):
            raise BrokerError(f"{self._owner}: {error}", permanent=True) from None
