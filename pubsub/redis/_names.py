"""The names of the Redis keys that headrace keeps beside a stream."""

from functools import lru_cache
from itertools import chain, count
from urllib.parse import quote

from redis.crc import key_slot

OUR_OWN = (b"headrace:keys:", b"headrace:delayed:", b"headrace:jobs:")


@lru_cache(maxsize=1024)
def prefix_for(kind: str, topic: str) -> str:
    """A prefix in the stream's cluster slot. Its tag is the topic's own, its name, or a number."""
    slot = key_slot(topic.encode())
    tags = chain([topic.partition("{")[2].partition("}")[0], topic], map(str, count()))
    tag = next(t for t in tags if t and "}" not in t and key_slot(f"{{{t}}}".encode()) == slot)
    return f"headrace:{kind}:{{{tag}}}:{quote(topic)}"


def delay_keys(topic: str) -> list[str]:
    """The stream, the keys in which its delayed messages wait, and one that is never made."""
    prefix = prefix_for("delayed:v1", topic)
    names = "due", "entries", "wake", "timers", "absent"
    return [topic, *(f"{prefix}:{name}" for name in names)]
