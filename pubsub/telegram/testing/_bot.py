"""One bot's Telegram, and the controls with which a script plays its users and its bad days."""

import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import anyio

from headrace.pubsub.telegram.testing._chats import BOT, Chats, describe_chat
from headrace.pubsub.telegram.testing._http import Refused, Server
from headrace.pubsub.telegram.testing._queue import Queue

_Fault = Callable[[], tuple[int, bytes]]


@dataclass
class Call:
    """A request, with the `time.monotonic()` of its arrival. It has a status once answered."""

    method: str
    params: dict
    at: float
    status: int | None = None


class FakeTelegram:
    """Serves at `url` during a `with` block, from threads of its own.

    Attributes:
        token: The only one that it accepts. Assign another to revoke it.
    """

    def __init__(self, *, flood_control: bool = False) -> None:
        """With `flood_control`, writing faster than Telegram's published limits earns a 429."""
        self.token = f"{BOT['id']}:fake-Secret_0123456789abcdefghijklmno"
        self._changed = threading.Condition()
        self._queue = Queue(self._changed)
        self._chats = Chats(flood_control)
        self._calls: list[Call] = []
        self._faults: dict[str, deque[_Fault]] = defaultdict(deque)

    def __enter__(self) -> Self:
        self._server = Server(self._respond)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        with self._changed:
            self._queue.closed = True
            self._changed.notify_all()

    # Playing the users.

    def say(self, chat: int, text: str, *, user: int | None = None) -> int | None:
        """A user writes in a chat, which is a group if negative. Returns the update's id."""
        message = self._message(chat, user) | {"text": text}
        if text.startswith("/"):
            command = {"type": "bot_command", "offset": 0, "length": len(text.split()[0])}
            message["entities"] = [command]
        return self.push("message", message)

    def press(self, chat: int, data: str, *, user: int | None = None) -> int | None:
        """A user presses a button under one of the bot's messages."""
        message = self._message(chat, user)
        query = {"id": str(message["message_id"]), "from": message["from"], "data": data}
        under = message | {"from": BOT}
        return self.push("callback_query", query | {"chat_instance": str(chat), "message": under})

    def push(self, kind: str, content: object) -> int | None:
        """Queue any update; bytes go in as they are. None means that the kind is not allowed."""
        encoded = content if isinstance(content, bytes) else json.dumps(content).encode()
        with self._changed:
            return self._queue.add(kind, encoded)

    def block(self, chat: int) -> None:
        """The user blocks the bot."""
        self._chats.blocked.add(chat)

    def migrate(self, chat: int, new_id: int) -> None:
        """The group becomes a supergroup."""
        self._chats.migrated[chat] = new_id

    # Looking on.

    def texts(self, chat: int) -> list[str]:
        """The bot's messages in a chat, as they read now."""
        with self._changed:
            return list(self._chats.texts[chat].values())

    async def wait_for(self, chat: int, fragment: str = "", *, timeout: float = 20.0) -> str:
        """Wait until one of the bot's messages in a chat contains `fragment`, and return it."""
        with anyio.fail_after(timeout):
            while not (found := [text for text in self.texts(chat) if fragment in text]):
                await anyio.sleep(0.005)
        return found[-1]

    def calls(self, method: str) -> list[Call]:
        """Every request for a method so far."""
        with self._changed:
            return [call for call in self._calls if call.method == method]

    @property
    def unconfirmed(self) -> int:
        """How many updates the bot has yet to confirm."""
        return len(self._queue.updates)

    # Making trouble.

    def fail(
        self, method: str, code: int, description: str = "", *, times: int = 1, **parameters: float
    ) -> None:
        """Refuse the next calls of a method. With no description, the answer is a page of HTML."""
        page = f"<html><h1>{code}</h1></html>".encode()
        body = Refused(code, description, **parameters).body if description else page
        self._faults[method] += [lambda: (code, body)] * times

    def hang(self, method: str) -> None:
        """Never answer the next call of a method."""

        def forever() -> tuple[int, bytes]:
            self._changed.wait_for(lambda: self._queue.closed)
            raise ConnectionError

        self._faults[method].append(forever)

    def expire(self) -> None:
        """The oldest unconfirmed update outlives its retention."""
        with self._changed:
            self._queue.updates.popleft()

    def renumber(self, next_id: int) -> None:
        """Go on from another id, as Telegram does after a quiet week."""
        self._queue.next_id = next_id

    def _message(self, chat: int, user: int | None) -> dict:
        user = user or abs(chat)
        return {
            "message_id": next(self._chats.message_ids),
            "from": {"id": user, "is_bot": False, "first_name": f"User {user}"},
            "chat": describe_chat(chat),
            "date": int(time.time()),
        }

    def _respond(self, path: str, params: dict) -> tuple[int, bytes]:
        bot, _, method = path.rpartition("/")
        with self._changed:
            self._calls.append(call := Call(method, params, time.monotonic()))
            try:
                if bot != f"/bot{self.token}":
                    known = bot.startswith("/bot")
                    raise Refused(401, "Unauthorized") if known else Refused(404, "Not Found")
                if self._faults[method]:
                    call.status, body = self._faults[method].popleft()()
                else:
                    body = b'{"ok":true,"result":%b}' % self._perform(method.lower(), params)
                    call.status = 200
            except Refused as refusal:
                call.status, body = refusal.code, refusal.body
        return call.status, body

    def _perform(self, method: str, params: dict) -> bytes:
        queue = self._queue
        result: object = True
        match method:
            case "getupdates":
                return queue.get(params)
            case "getme":
                result = BOT
            case "sendmessage":
                result = self._chats.send(params)
            case "editmessagetext":
                result = self._chats.edit(params)
            case "getwebhookinfo":
                result = {"url": queue.webhook, "has_custom_certificate": False}
                result["pending_update_count"] = self.unconfirmed
            case "setwebhook" | "deletewebhook":  # It is only noted: nothing is sent to the URL.
                queue.webhook = params.get("url", "")
                queue.allow(params)
                self._changed.notify_all()
            case "answercallbackquery" | "sendchataction":
                pass
            case _:
                raise Refused(404, "Not Found")
        return json.dumps(result).encode()
