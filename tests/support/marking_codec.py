"""A codec whose import in a worker process leaves a file, at the path in `CODEC_MARK`."""

import os
from pathlib import Path

if mark := os.environ.get("CODEC_MARK"):
    Path(mark).touch()


class MarkingCodec:
    async def decode(self, message, type, topic):
        raise NotImplementedError

    async def encode(self, value, topic):
        raise NotImplementedError
