"""Loading the Lua scripts: the steps that must be atomic, or would cost a round trip each."""

import re
from functools import cache
from importlib.resources import files

import msgpack


@cache
def lua(name: str) -> str:
    """The script `lua/<name>.lua`, with the files that its `--#include` lines name, each once."""
    included: set[str] = set()

    def text_of(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = files("headrace.pubsub.redis").joinpath(f"lua/{name}.lua").read_text("utf-8")
        text = re.sub(r"(?m)^ *--( .*)?\n", "", text)  # A script may be sent with every read.
        return re.sub(r"(?m)^--#include (.+)$", lambda m: "".join(map(text_of, m[1].split())), text)

    return text_of(name)


def pack(value: object) -> bytes:
    """MessagePack for a script. Lua cannot read the binary type, which msgspec would write."""
    packed: bytes = msgpack.packb(value, use_bin_type=False)
    return packed
