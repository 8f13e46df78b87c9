"""One bot's Telegram, and the controls with which a script plays its users and its bad days."""

import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import anyio

from headrace.pubsub.telegram.testing._chats import (
    BOT,
    MEDIA,
    Chats,
    describe_chat,
    nested,
    refuse_nulls,
)
from headrace.pubsub.telegram.testing._flood import FloodControl
from headrace.pubsub.telegram.testing._http import Json, Refused, Server, Upload, bad_request
from headrace.pubsub.telegram.testing._queue import Queue
from headrace.pubsub.telegram.testing._webhook import Webhook

_Fault = Callable[[], tuple[int, bytes]]


@dataclass
class Call:
    """A request, with the `time.monotonic()` of its arrival. It has a status once answered."""

    method: str
    params: Json
    at: float
    status: int | None = None


class FakeTelegram:
    """Serves at `url` during a `with` block, from threads of its own.

    Attributes:
        token: The only one that it accepts. Assign another to revoke it.
    """

    def __init__(
        self, *, flood_control: bool = False, overall_limit: tuple[int, float] = (30, 1.0)
    ) -> None:
        """With `flood_control`, writing faster than Telegram's published limits earns a 429.

        A higher `overall_limit`, in messages and seconds, makes a test of a broadcast shorter.
        """
        self.token = f"{BOT['id']}:fake-Secret_0123456789abcdefghijklmno"
        self._changed = threading.Condition()
        self._queue = Queue(self._changed)
        self._chats = Chats(FloodControl(overall_limit) if flood_control else None)
        self._webhook = Webhook(self._queue, self._changed)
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
            self._chats.learn(content)
            return self._queue.add(kind, encoded)

    def block(self, chat: int) -> None:
        """The user blocks the bot, or the group removes it."""
        self._chats.blocked.add(chat)

    def migrate(self, chat: int, new_id: int) -> None:
        """The group becomes a supergroup."""
        self._chats.migrated[chat] = new_id

    # Looking on.

    def texts(self, chat: int) -> list[str]:
        """The bot's messages in a chat, as they read now."""
        with self._changed:
            return list(self._chats.texts[chat].values())

    def files(self, chat: int) -> list[Upload]:
        """The files that the bot has sent to a chat, each with a `name` and its `data`."""
        with self._changed:
            return list(self._chats.files[chat].values())

    async def wait_for(self, chat: int, fragment: str = "", *, timeout: float = 20.0) -> str:
        """Wait until one of the bot's messages in a chat contains `fragment`, and return it."""
        with anyio.move_on_after(timeout):
            while not (found := [text for text in self.texts(chat) if fragment in text]):
                await anyio.sleep(0.005)
            return found[-1]
        raise TimeoutError(
            f"chat {chat} got no message with {fragment!r} in {timeout:g} s: "
            f"its last ones are {self.texts(chat)[-5:]}"
        )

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

    def _message(self, chat: int, user: int | None) -> Json:
        user = user or abs(chat)
        return {
            "message_id": next(self._chats.message_ids),
            "from": {"id": user, "is_bot": False, "first_name": f"User {user}"},
            "chat": describe_chat(chat),
            "date": int(time.time()),
        }

    def _respond(self, path: str, params: Json) -> tuple[int, bytes]:
        bot, _, method = path.rpartition("/")
        with self._changed:
            self._calls.append(call := Call(method, params, time.monotonic()))
            try:
                if bot == f"/file/bot{self.token}":
                    return self._download(method)
                if bot != f"/bot{self.token}":
                    known = bot.startswith("/bot")
                    raise Refused(401, "Unauthorized") if known else Refused(404, "Not Found")
                if self._faults[method]:
                    call.status, body = self._faults[method].popleft()()
                else:
                    if method.lower() == "getupdates":
                        result = self._queue.get(params)
                    else:
                        result = json.dumps(self._perform(method.lower(), params)).encode()
                    call.status, body = 200, b'{"ok":true,"result":%b}' % result
            except Refused as refusal:
                call.status, body = refusal.code, refusal.body
        return call.status, body

    def _download(self, file_id: str) -> tuple[int, bytes]:
        if (file := self._chats.known_files.get(file_id)) is None:
            raise Refused(404, "Not Found")
        return 200, file.data

    def _perform(self, method: str, params: Json) -> object:
        chats = self._chats
        refuse_nulls(params)
        match method:
            case "getme":
                return BOT
            case "sendmessage":
                return chats.send(params)
            case _ if method.startswith("send") and (kind := method[4:]) in MEDIA:
                item = params | {"type": kind, "media": params.get(kind)}
                return chats.send_media([item], params)[0]
            case "sendmediagroup":
                if not 1 <= len(items := nested(params, "media") or []) <= 10:
                    raise bad_request("an album must have from 2 to 10 parts")
                return chats.send_media(items, params)
            case "editmessagetext" | "editmessagereplymarkup":
                return chats.edit(params, keyboard_only=method != "editmessagetext")
            case "deletemessage":
                chats.delete(params)
            case "getfile":
                if (file_id := params.get("file_id")) not in chats.known_files:
                    raise bad_request("invalid file_id")
                return dict.fromkeys(("file_id", "file_unique_id", "file_path"), file_id)
            case "getwebhookinfo":
                info = {"url": self._queue.webhook, "has_custom_certificate": False}
                return info | {"pending_update_count": self.unconfirmed} | self._webhook.last_error
            case "setwebhook" | "deletewebhook":
                self._webhook.set(params)
            case "sendchataction" | "sendmessagedraft":
                chats.reachable(params)
            case "answerguestquery":
                return {"inline_message_id": str(next(chats.message_ids))}
            case "answercallbackquery" | "answerinlinequery" | "setmycommands":
                pass
            case _:
                raise Refused(404, "Not Found")
        return True
