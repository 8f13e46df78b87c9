"""A stand-in for a paid model."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import anyio


@dataclass
class Completion:
    text: str
    tokens: int


class Provider:
    """Repeats what it is told, a word at a time."""

    def __init__(self, word_time: float = 0.05, batch_time: float = 1.0) -> None:
        self.word_time = word_time
        self.batch_time = batch_time

    async def bill(self, service: str, subject: str) -> None:
        print(f"billed: {service} {subject!r}")

    async def complete(
        self, prompt: str, max_tokens: int, on_text: Callable[[str], None] | None = None
    ) -> Completion:
        await self.bill("complete", prompt)
        words = [f"{word} " for word in f"You said: {prompt}".split()][:max_tokens]
        for word in words:
            await anyio.sleep(self.word_time)
            if on_text is not None:
                on_text(word)
        return Completion("".join(words), tokens=len(prompt.split()) + len(words))

    async def transcribe(self, audio: bytes) -> str:
        await self.bill("transcribe", text := audio.decode("ascii", "ignore"))
        return text

    async def start_batch(self, prompt: str) -> str:
        """The batch's id."""
        await self.bill("batch", prompt)
        return f"{time.time() + self.batch_time} {prompt}"

    async def batch_result(self, batch_id: str) -> str | None:
        """None until it is ready. Asking is free."""
        ready_at, _, prompt = batch_id.partition(" ")
        return f"Your batch: {prompt}" if time.time() >= float(ready_at) else None
