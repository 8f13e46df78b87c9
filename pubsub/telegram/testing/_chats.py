"""What the bot has written, and the reasons for which Telegram would refuse it."""

import re
import time
from collections import defaultdict
from itertools import count
from typing import Any

import msgspec

from headrace.backend import encode_text
from headrace.pubsub.telegram.testing._flood import FloodControl
from headrace.pubsub.telegram.testing._http import Json, Refused, Upload, bad_request
from headrace.pubsub.telegram.testing._markup import shown

MEDIA = ("animation", "audio", "document", "photo", "video", "voice")

_NESTED = [
    "reply_markup",
    "reply_parameters",
    "link_preview_options",
    "entities",
    "caption_entities",
    "media",
    "result",
    "results",
    "ephemeral_message_parameters",
    "commands",
    "prices",
]
_LARGEST_UPLOAD = 50 * 1024 * 1024
_LARGEST_DOWNLOAD = 20 * 1024 * 1024


def describe_chat(chat_id: int) -> Json:
    if chat_id < 0:
        return {"id": chat_id, "type": "supergroup", "title": f"Group {-chat_id}"}
    return {"id": chat_id, "type": "private", "first_name": f"User {chat_id}"}


def nested(params: Json, name: str) -> Any:
    """A parameter that holds JSON, which a form sends as text."""
    try:
        return msgspec.json.decode(value) if isinstance(value := params.get(name), str) else value
    except msgspec.DecodeError:
        raise bad_request(f"can't parse {name} JSON object") from None


def refuse_nulls(params: Json) -> None:
    """The server reads each field of an object as its type, and null is none of them."""

    def check(value: object, name: str) -> None:
        if isinstance(value, dict):
            for field, item in value.items():
                if item is None:
                    raise bad_request(f'can\'t parse {name}: Field "{field}" must not be null')
                check(item, name)
        elif isinstance(value, list):
            for item in value:
                check(item, name)

    for name in _NESTED:
        check(nested(params, name), name)


class Chats:
    """The bot's messages and files, by chat and by id.

    Attributes:
        by_topic: The direct messages chats of channels, where a message must name its topic.
        known_files: By `file_id`. One that an update only names has no content.
        drafts: The parameters of each chat's draft, until the bot sends it a message.
        others: The chat and id of each message that a user wrote.
    """

    def __init__(self, bot: Json, flood_control: FloodControl | None) -> None:
        self.drafts: dict[int, Json] = {}
        self.texts: dict[int, dict[int, str]] = defaultdict(dict)
        self.files: dict[int, dict[int, Upload]] = defaultdict(dict)
        self.known_files: dict[str, Upload] = {}
        self.others: set[tuple[int, int]] = set()
        self.blocked: set[int] = set()
        self.by_topic: set[int] = set()
        self.migrated: dict[int, int] = {}
        self.message_ids = count(1)
        self._bot = bot
        self._flood_control = flood_control

    def learn(self, content: object) -> None:
        """Note the files, messages and kinds of chat that an update shows."""
        match content:
            case {"file_id": str(file_id)}:
                self.known_files.setdefault(file_id, Upload(file_id, b""))
            case {"is_direct_messages": True, "id": int(chat)}:
                self.by_topic.add(chat)
            case {"message_id": int(number), "chat": {"id": int(chat)}}:
                self.others.add((chat, number))
        if isinstance(content, dict | list):
            for item in content.values() if isinstance(content, dict) else content:
                self.learn(item)

    def send(self, params: Json) -> Json:
        chat, text = self._destination(params), _text_of(params)
        self._count(chat)
        self.drafts.pop(chat, None)
        return self._write(chat, next(self.message_ids), text)

    def draft(self, params: Json) -> None:
        if (chat := self.reachable(params)) < 0 or not int(params.get("draft_id") or 0):
            raise bad_request("a draft needs a private chat and a draft_id")
        self.drafts[chat] = params | {"text": params.get("text") and _text_of(params)}

    def keep(self, kind: str, number: int, file: Upload) -> Json:
        """Give a file an id, and return the part of a message that describes it."""
        self.known_files[file_id := f"file-{number}"] = file
        facts: Json = {"file_id": file_id, "file_unique_id": file_id, "file_name": file.name}
        facts |= {"file_size": len(file.data), "width": 1, "height": 1, "duration": 1}
        return {kind: [facts] if kind == "photo" else facts}

    def describe_file(self, file_id: str) -> Json:
        if (file := self.known_files.get(file_id)) is None:
            raise bad_request("invalid file_id")
        if len(file.data) > _LARGEST_DOWNLOAD:
            raise bad_request("file is too big")
        facts = {"file_size": len(file.data), "file_path": f"files/{file_id}"}
        return facts | {"file_id": file_id, "file_unique_id": file_id}

    def send_media(self, items: list[Json], params: Json) -> list[Json]:
        """Each item has a `type`, its `media`, and perhaps a caption."""
        chat = self._destination(params)
        checked = [(item["type"], self._file_of(item, params), _caption_of(item)) for item in items]
        self._count(chat, len(items))
        messages = []
        for kind, file, caption in checked:
            number = next(self.message_ids)
            self.files[chat][number] = file
            message = self._message(chat, number) | self.keep(kind, number, file)
            if caption:
                self.texts[chat][number] = message["caption"] = caption
            messages.append(message)
        return messages

    def edit(self, params: Json, *, keyboard_only: bool = False) -> Json:
        chat, number = self.reachable(params), int(params.get("message_id", 0))
        text = self.texts[chat].get(number, "") if keyboard_only else _text_of(params)
        if not self._exists(chat, number):
            raise bad_request("message to edit not found")
        self._count(chat)
        if keyboard_only:
            return self._message(chat, number)
        if self.texts[chat].get(number) == text and "reply_markup" not in params:
            raise bad_request("message is not modified")
        return self._write(chat, number, text)

    def delete(self, params: Json) -> None:
        chat, number = self.reachable(params), int(params.get("message_id", 0))
        if not self._exists(chat, number):
            raise bad_request("message to delete not found")
        self.texts[chat].pop(number, None)
        self.files[chat].pop(number, None)
        self.others.discard((chat, number))

    def reachable(self, params: Json) -> int:
        """The call's chat, if the bot may write to it."""
        if not re.fullmatch(r"-?[0-9]+", str(params.get("chat_id"))):
            raise bad_request("chat not found")
        if (chat := int(params["chat_id"])) in self.blocked:
            why = "blocked by the user" if chat > 0 else "kicked from the supergroup chat"
            raise Refused(403, f"Forbidden: bot was {why}")
        if chat in self.migrated:
            upgraded = "Bad Request: group chat was upgraded to a supergroup chat"
            raise Refused(400, upgraded, migrate_to_chat_id=self.migrated[chat])
        return chat

    def _destination(self, params: Json) -> int:
        chat = self.reachable(params)
        if chat in self.by_topic and not params.get("direct_messages_topic_id"):
            raise bad_request("channel direct messages topic must be specified")
        return chat

    def _exists(self, chat: int, number: int) -> bool:
        ours = number in self.texts[chat] or number in self.files[chat]
        return ours or (chat, number) in self.others

    def _count(self, chat: int, parts: int = 1) -> None:
        if self._flood_control is not None:
            self._flood_control.count(chat, parts)

    def _message(self, chat: int, number: int) -> Json:
        facts = {"chat": describe_chat(chat), "from": self._bot, "date": int(time.time())}
        return {"message_id": number} | facts

    def _write(self, chat: int, number: int, text: str) -> Json:
        self.texts[chat][number] = text
        return self._message(chat, number) | {"text": text}

    def _file_of(self, item: Json, params: Json) -> Upload:
        file = item.get("media")
        if isinstance(file, str) and file.startswith("attach://"):
            file = params.get(file.removeprefix("attach://"))
        if isinstance(file, Upload):
            if len(file.data) > _LARGEST_UPLOAD:
                raise Refused(413, "Request Entity Too Large")
            if not file.data:
                raise bad_request("file must be non-empty")
            return file
        if not file or not isinstance(file, str):
            raise bad_request(f"there is no {item['type']} in the request")
        if file.startswith(("http://", "https://")):  # It is only noted, and never fetched.
            return Upload(file, b"")
        if file not in self.known_files:
            raise bad_request("wrong remote file identifier specified")
        return self.known_files[file]


def _units(text: str) -> int:
    return sum(2 if character > "\uffff" else 1 for character in text)


def _text_of(params: Json) -> str:
    text = str(params.get("text", ""))
    if len(encode_text(text)) > 32_768:
        raise bad_request("text is too long")
    if not (visible := shown(text, params.get("parse_mode"))).strip():
        raise bad_request("message text is empty")
    if _units(visible) > 4096:
        raise bad_request("message is too long")
    return text


def _caption_of(item: Json) -> str:
    caption = str(item.get("caption") or "")
    if _units(shown(caption, item.get("parse_mode"))) > 1024:
        raise bad_request("message caption is too long")
    return caption
