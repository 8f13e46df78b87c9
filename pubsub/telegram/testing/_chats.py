"""What the bot has written, and the reasons for which Telegram would refuse it."""

import re
import time
from collections import defaultdict
from itertools import count

from headrace.pubsub.telegram.testing._http import Refused

BOT = {"id": 4242, "is_bot": True, "first_name": "Fake", "username": "fake_bot"}


def describe_chat(chat_id: int) -> dict:
    if chat_id < 0:
        return {"id": chat_id, "type": "supergroup", "title": f"Group {-chat_id}"}
    return {"id": chat_id, "type": "private", "first_name": f"User {chat_id}"}


class Chats:
    """The bot's messages, by chat and by id."""

    def __init__(self, flood_control: bool) -> None:
        self.texts: dict[int, dict[int, str]] = defaultdict(dict)
        self.blocked: set[int] = set()
        self.migrated: dict[int, int] = {}
        self.message_ids = count(1)
        self._flood_control = flood_control
        self._writes: list[tuple[float, int]] = []

    def send(self, params: dict) -> dict:
        chat, text = self._admit(params)
        return self._write(chat, next(self.message_ids), text)

    def edit(self, params: dict) -> dict:
        chat, text = self._admit(params)
        if (message_id := int(params.get("message_id", 0))) not in self.texts[chat]:
            raise Refused(400, "Bad Request: message to edit not found")
        if self.texts[chat][message_id] == text and "reply_markup" not in params:
            raise Refused(400, "Bad Request: message is not modified")
        return self._write(chat, message_id, text)

    def _write(self, chat: int, message_id: int, text: str) -> dict:
        self.texts[chat][message_id] = text
        where = {"message_id": message_id, "chat": describe_chat(chat)}
        return where | {"from": BOT, "date": int(time.time()), "text": text}

    def _admit(self, params: dict) -> tuple[int, str]:
        if not re.fullmatch(r"-?[0-9]+", str(params.get("chat_id"))):
            raise Refused(400, "Bad Request: chat not found")
        chat, text = int(params["chat_id"]), str(params.get("text", ""))
        if chat in self.blocked:
            raise Refused(403, "Forbidden: bot was blocked by the user")
        if chat in self.migrated:
            upgraded = "Bad Request: group chat was upgraded to a supergroup chat"
            raise Refused(400, upgraded, migrate_to_chat_id=self.migrated[chat])
        visible = _parse(text, str(params.get("parse_mode") or "").lower())
        if not visible.strip():
            raise Refused(400, "Bad Request: message text is empty")
        if len(visible.encode("utf-16-le")) > 2 * 4096:
            raise Refused(400, "Bad Request: message is too long")
        if self._flood_control:
            self._count_write(chat)
        return chat, text

    def _count_write(self, chat: int) -> None:
        now = time.monotonic()
        minute = self._writes = [write for write in self._writes if write[0] > now - 60]
        second = [to for at, to in minute if at > now - 1]
        group_is_full = chat < 0 and sum(to == chat for _, to in minute) >= 20
        if group_is_full or chat in second or len(second) >= 30:
            wait = 60 if group_is_full else 1
            raise Refused(429, f"Too Many Requests: retry after {wait}", retry_after=wait)
        self._writes.append((now, chat))


def _parse(text: str, mode: str) -> str:
    """The text without its markup. Only the commonest mistake is noticed: an unpaired mark."""
    if not mode:
        return text
    if mode == "html":
        paired = len(re.findall("<[^/]", text)) == text.count("</")
        visible = re.sub("<[^>]*>", "", text)
    elif mode in ("markdown", "markdownv2"):
        bare = re.sub(r"\\.", "x", text)
        paired = not any(bare.count(mark) % 2 for mark in "*_`")
        visible = re.sub("[*_`]", "", bare)
    else:
        raise Refused(400, "Bad Request: unsupported parse_mode")
    if not paired:
        raise Refused(400, "Bad Request: can't parse entities")
    return visible
