"""An answer that its chat sees while it is being written.

One task brings the chat up to date with the text, pauses for as long as the chat's limits need, and
does so again. Whatever is written meanwhile goes into the next edit, so writing never waits.
"""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from headrace import ArgumentTypeError, BrokerError, PublishError
from headrace.lowlevel import Log, Notifier, background, task_group
from headrace.pubsub.telegram._api import TelegramError
from headrace.pubsub.telegram._params import Params, plain
from headrace.pubsub.telegram._sender import Pointless
from headrace.pubsub.telegram._splitting import split_message
from headrace.pubsub.telegram._stopping import on_stop

Call = Callable[[str, Params], Awaitable[Any]]

_REFRESH = 4.0  # "typing" lasts for five seconds.
_SHORTEST_PAUSE = 0.25
_PLACE = ("chat_id", "business_connection_id", "message_thread_id")
_EDITABLE = ("business_connection_id", "text", "parse_mode", "link_preview_options", "reply_markup")


class LiveAnswer:
    """What `TelegramPublisher.live` gives.

    Attributes:
        text: All that has been written.
        stopped: Whether the user has stopped the answer, which cuts the block short.
    """

    def __init__(self, written: Notifier) -> None:
        self.text = ""
        self.stopped = False
        self._written = written

    def write(self, delta: str) -> None:
        """Add to the text. It never waits."""
        if not isinstance(delta, str):
            raise ArgumentTypeError(f"write takes a string, not {type(delta).__name__}")
        self.text += delta
        self._written.notify()


@asynccontextmanager
async def live_answer(
    call: Call, params: Params, *, pause: float, can_stop: bool, log: Log
) -> AsyncIterator[LiveAnswer]:
    """`params` are those of `sendMessage`, and `pause` is the seconds between edits."""
    answer = LiveAnswer(written := Notifier())
    display, ended, writing = _Display(call, params, can_stop), anyio.Event(), anyio.CancelScope()
    failure: PublishError | None = None

    def stop() -> None:
        answer.stopped = True
        writing.cancel()

    async def keep_up() -> None:
        while not ended.is_set():
            shown, display.calls = answer.text, 0
            with suppress(BrokerError):  # The last text is what must arrive.
                await display.preview(shown)
            if shown.strip():
                with anyio.move_on_after(max(pause * display.calls, _SHORTEST_PAUSE)):
                    await ended.wait()
            with anyio.move_on_after(_REFRESH):
                await written.until(partial(has_news, shown))

    def has_news(shown: str) -> bool:
        return ended.is_set() or answer.text.strip() != shown.strip()

    async def deliver() -> None:
        nonlocal failure
        # A request that was cut short could still arrive, and after the last text.
        with anyio.CancelScope(shield=True):
            await keep_up()
            try:
                await display.finish(answer.text)
            except PublishError as error:
                log.warning("a live answer's last text was not sent", reason=str(error))
                failure = None if isinstance(error, Pointless) else error

    async with task_group() as tasks:
        tasks.start_soon(deliver)
        try:
            async with background(partial(on_stop, params["chat_id"], stop)):
                with writing:
                    yield answer
        finally:
            ended.set()
            written.notify()
    if failure is not None:
        raise failure


class _Display:
    """The messages that show one answer.

    Attributes:
        calls: How many times it has written to the chat.
    """

    def __init__(self, call: Call, params: Params, can_stop: bool) -> None:
        self.calls = 0
        self._call = call
        self._previewed = ""
        self._params = params
        is_private = str(params["chat_id"]).isdecimal() and "business_connection_id" not in params
        self._draft_id = random.randrange(1, 2**31) if can_stop and is_private else None
        self._sent: list[tuple[Params, Params]] = []  # each message's address, and its content

    async def preview(self, text: str) -> None:
        """Show an unfinished text. Only its last message changes."""
        first = max(len(self._sent) - 1, 0)
        if self._draft_id is not None:
            await self._formatted_or_plain(partial(self._show_draft, first), text)
        elif not text.strip():
            await self._call("sendChatAction", _only(self._params, _PLACE) | {"action": "typing"})
        elif text != self._previewed:
            await self._formatted_or_plain(partial(self._show, first), text)
            self._previewed = text

    async def finish(self, text: str) -> None:
        """Show the whole text. Markup that was open before may move where it is cut."""
        if text.strip():
            count = await self._formatted_or_plain(partial(self._show, 0), text)
            for address, _ in self._sent[count:]:
                await self._call("deleteMessage", address)

    async def _formatted_or_plain(
        self, show: Callable[[list[Params]], Awaitable[None]], text: str
    ) -> int:
        params = plain(self._params | {"text": text if text.strip() else ""})
        try:
            await show(parts := split_message(params))
        except TelegramError as error:
            is_refused = error.permanent and not isinstance(error, Pointless)
            if not is_refused or params.pop("parse_mode", None) is None:
                raise
            await show(parts := split_message(params))
        return len(parts)

    async def _show_draft(self, first: int, parts: list[Params]) -> None:
        await self._show(first, parts[:-1])
        draft = _only(parts[-1], (*_PLACE, "text", "parse_mode"))
        self.calls += 1
        await self._call("sendMessageDraft", draft | {"draft_id": self._draft_id, "can_stop": True})

    async def _show(self, first: int, parts: list[Params]) -> None:
        for index, part in enumerate(parts[first:], first):
            if index < len(self._sent) and await self._edit(index, part):
                continue
            self.calls += 1
            sent = await self._call("sendMessage", part)
            address = {"chat_id": sent["chat"]["id"], "message_id": sent["message_id"]}
            self._sent[index : index + 1] = [(address, part)]

    async def _edit(self, index: int, part: Params) -> bool:
        """Returns False if the message has been deleted."""
        address, content = self._sent[index]
        if content != part:
            self._sent[index] = address, {}  # After a failure, what it shows is unknown.
            self.calls += 1
            try:
                await self._call("editMessageText", address | _only(part, _EDITABLE))
            except TelegramError as error:
                if "not found" in error.description or "upgraded" in error.description:
                    return False
                if "message is not modified" not in error.description:
                    raise
            self._sent[index] = address, part
        return True


def _only(params: Params, names: tuple[str, ...]) -> Params:
    return {name: params[name] for name in names if name in params}
