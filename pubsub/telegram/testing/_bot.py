"""One bot's Telegram, and the controls with which a script plays its users and its bad days."""

import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import anyio
import msgspec

from headrace.pubsub.telegram.testing._chats import (
    MEDIA,
    Chats,
    describe_chat,
    nested,
    refuse_nulls,
)
from headrace.pubsub.telegram.testing._flood import FloodControl
from headrace.pubsub.telegram.testing._http import Json, Refused, Server, Upload, bad_request
from headrace.pubsub.telegram.testing._payments import Payments
from headrace.pubsub.telegram.testing._queue import Queue
from headrace.pubsub.telegram.testing._webhook import Webhook

_Fault = Callable[[], tuple[int, bytes]]

_FIRST_BOT_ID = 4242
_PATH = re.compile(r"(/file)?/bot(([0-9]*)[^/]*)/(.*)")
_ALWAYS_TRUE = ("answercallbackquery", "answerinlinequery", "answershippingquery", "setmycommands")


@dataclass
class Call:
    """A request, with the `time.monotonic()` of its arrival. It has a status once answered."""

    method: str
    params: Json
    at: float
    status: int | None = None


class FakeTelegram:
    """Serves at `url` during a `with` block, from threads of its own.

    It knows the methods for text, media, edits, drafts, queries, payments, files and webhooks, and
    answers 404 to the rest. Its refusals are not always in Telegram's words. With `flood_control`,
    it answers 429 past Telegram's limits. To test a webhook, call `setWebhook` with an
    `http://127.0.0.1` URL.

    Attributes:
        token: The bot's token. Assign another to revoke it.
    """

    def __init__(
        self, *, flood_control: bool = False, overall_limit: tuple[int, float] = (30, 1.0)
    ) -> None:
        """With `flood_control`, writing faster than Telegram's published limits earns a 429.

        A higher `overall_limit`, in messages and seconds, makes a test of a broadcast shorter.
        """
        self._me: Json = {"is_bot": True, "first_name": "Fake", "username": "fake_bot"}
        self._bots: dict[str, FakeTelegram] = {}
        self._join(self._bots)
        self._flood_control, self._overall_limit = flood_control, overall_limit
        self._changed = threading.Condition()
        self._queue = Queue(self._changed)
        self._chats = Chats(self._me, FloodControl(overall_limit) if flood_control else None)
        self._payments = Payments(self._chats, self._tell)
        self._webhook = Webhook(self._queue, self._changed)
        self._calls: list[Call] = []
        self._faults: dict[str, deque[_Fault]] = defaultdict(deque)

    def __enter__(self) -> Self:
        self._server = Server(self._route)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        for bot in self._bots.values():
            bot._close()  # noqa: SLF001

    def add_bot(self) -> "FakeTelegram":
        """Another bot at the same `url`, with its own token, chats and limits. Do not enter it."""
        bot = FakeTelegram(flood_control=self._flood_control, overall_limit=self._overall_limit)
        bot._join(self._bots)
        bot.port, bot.url = self.port, self.url
        return bot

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
        under = message | {"from": self._me}
        return self.push("callback_query", query | {"chat_instance": str(chat), "message": under})

    def upload(
        self, chat: int, data: bytes, *, kind: str = "document", name: str = "file", **more: object
    ) -> int | None:
        """A user sends a file. `more` are further fields of the message, such as `caption`."""
        message = self._message(chat, None)
        file = self._chats.keep(kind, message["message_id"], Upload(name, data))
        return self.push("message", message | file | more)

    def press_stop(self, chat: int) -> int | None:
        """A user presses the stop button of the bot's draft."""
        if not (draft := self._chats.drafts.get(chat, {})).get("can_stop"):
            raise LookupError(f"chat {chat} has no draft with a stop button")
        stop = {"chat": describe_chat(chat), "draft_id": int(draft["draft_id"])}
        return self.push("stopped_message_generation", stop)

    def pay(self, chat: int, *, user: int | None = None) -> int | None:
        """A user begins to pay the chat's last invoice. If the bot accepts, the payment follows."""
        with self._changed:
            query = self._payments.begin(chat, self._message(chat, user)["from"])
            return self.push("pre_checkout_query", query)

    def push(self, kind: str, content: object) -> int | None:
        """Queue any update; bytes go in as they are. None means that the kind is not allowed."""
        encoded = content if isinstance(content, bytes) else msgspec.json.encode(content)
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

    def draft(self, chat: int) -> str | None:
        """The text of the bot's draft in a chat, or None if it has none."""
        draft = self._chats.drafts.get(chat)
        return None if draft is None else draft["text"] or ""

    @property
    def charges(self) -> list[Json]:
        """Each payment, as in `successful_payment`, with its `chat`, its `user` and `refunded`."""
        with self._changed:
            return [dict(charge) for charge in self._payments.charges.values()]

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
        """Refuse the next calls of a method, or of "download". With no description, in HTML."""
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

    def _join(self, bots: dict[str, "FakeTelegram"]) -> None:
        self._me["id"] = bot_id = _FIRST_BOT_ID + len(bots)
        self.token = f"{bot_id}:fake-Secret_0123456789abcdefghijklmno"
        self._bots, bots[str(bot_id)] = bots, self

    def _close(self) -> None:
        with self._changed:
            self._queue.closed = True
            self._changed.notify_all()

    def _tell(self, chat: int, user: int, content: Json) -> None:
        self.push("message", self._message(chat, user) | content)

    def _message(self, chat: int, user: int | None) -> Json:
        user = user or abs(chat)
        return {
            "message_id": next(self._chats.message_ids),
            "from": {"id": user, "is_bot": False, "first_name": f"User {user}"},
            "chat": describe_chat(chat),
            "date": int(time.time()),
        }

    def _route(self, path: str, params: Json) -> tuple[int, bytes]:
        found = _PATH.fullmatch(path)
        return self._bots.get(found[3] if found else "", self)._respond(path, params)  # noqa: SLF001

    def _respond(self, path: str, params: Json) -> tuple[int, bytes]:
        if (found := _PATH.fullmatch(path)) is None:
            return 404, Refused(404, "Not Found").body
        method = "download" if found[1] else found[4]
        with self._changed:
            self._calls.append(call := Call(method, params, time.monotonic()))
            try:
                if found[2] != self.token:
                    raise Refused(401, "Unauthorized")
                if self._faults[method]:
                    call.status, body = self._faults[method].popleft()()
                elif found[1]:
                    call.status, body = self._download(found[4].removeprefix("files/"))
                else:
                    if method.lower() == "getupdates":
                        result = self._queue.get(params)
                    else:
                        result = msgspec.json.encode(self._perform(method.lower(), params))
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
                return self._me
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
                return chats.describe_file(str(params.get("file_id")))
            case "sendinvoice":
                return self._payments.send_invoice(params)
            case "createinvoicelink":
                return self._payments.create_link(params)
            case "answerprecheckoutquery":
                self._payments.answer(params)
            case "refundstarpayment":
                self._payments.refund(params)
            case "getwebhookinfo":
                info = {"url": self._queue.webhook, "has_custom_certificate": False}
                return info | {"pending_update_count": self.unconfirmed} | self._webhook.last_error
            case "setwebhook" | "deletewebhook":
                self._webhook.set(params)
            case "sendmessagedraft":
                chats.draft(params)
            case "sendchataction":
                chats.reachable(params)
            case "answerguestquery":
                return {"inline_message_id": str(next(chats.message_ids))}
            case _ if method not in _ALWAYS_TRUE:
                raise Refused(404, "Not Found")
        return True
