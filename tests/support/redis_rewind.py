"""Taking one topic of a Redis back in time."""

from contextlib import asynccontextmanager

import redis.asyncio as redis

_AN_HOUR = 3_600_000  # ms


@asynccontextmanager
async def rewinding(url, topic):
    """Gives `rewind()`, which puts the topic and its groups back as they were on entry.

    As with a clock that is behind, the messages published after that get the ids of those that
    were lost. For that, the stream's last id is set an hour ahead.
    """
    async with redis.from_url(url) as client:

        async def keys():
            return [topic, *await client.keys(f"headrace:*:{topic}:*")]

        async def rewind():
            async with client.pipeline() as together:
                together.delete(*await keys())
                for key, dump in backup.items():
                    together.restore(key, 0, dump)
                await together.execute()

        if not await client.exists(topic):
            await client.xadd(topic, {"": ""}, maxlen=0, approximate=False)
        last_id = (await client.xinfo_stream(topic))["last-generated-id"]
        now = (await client.time())[0] * 1000
        ahead = max(int(last_id.partition(b"-")[0]), now) + _AN_HOUR
        await client.execute_command("XSETID", topic, f"{ahead}-0")
        backup = {key: dump for key in await keys() if (dump := await client.dump(key))}
        yield rewind
