"""A call's parameters in the form that Telegram takes: plain JSON with no nulls, and files."""

import os
from pathlib import Path
from typing import Any

import anyio

from headrace import ArgumentTypeError, Message, PublishError
from headrace.lowlevel import check_name, describe

Params = dict[str, Any]

Uploads = dict[str, tuple[str, bytes]]
"""Each file's name and content, by the name of its part of the request."""


class File:
    """A file to upload with `TelegramPublisher.call`, as a parameter or inside one.

    Args:
        data_or_path: The content, or the path of a file, which is read whole at each call.
        name: The name that the recipient sees. A path's own is the default.
    """

    def __init__(
        self, data_or_path: bytes | str | os.PathLike[str], name: str | None = None
    ) -> None:
        if isinstance(data_or_path, bytes | bytearray | memoryview):
            self._source: bytes | Path = bytes(data_or_path)
            if name is None:
                raise ArgumentTypeError("a File made of bytes needs a name: File(data, 'a.pdf')")
        elif isinstance(data_or_path, str | os.PathLike):
            self._source = Path(data_or_path)
            name = self._source.name if name is None else name
        else:
            raise ArgumentTypeError(
                f"File takes bytes or a path, not {type(data_or_path).__name__}: "
                "pass an open file's read()"
            )
        self.name = check_name("name", name)

    def __repr__(self) -> str:
        return f"<File {self.name!r}>"


def plain(params: Params, files: dict[str, File] | None = None) -> Params:
    """The parameters as JSON values, without what is unset. Each `File` is moved to `files`."""
    if files is not None:
        # Some methods look for a file only under the parameter's own name.
        files |= {name: value for name, value in params.items() if isinstance(value, File)}
        params = {name: value for name, value in params.items() if name not in files}
    result: Params = without_nulls(Message.of(_simplified(params, files)).json())
    return result


def without_nulls(value: Any) -> Any:
    """Models write null for a field that is not set, where Telegram wants it left out."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def chat_of(params: Params) -> str | None:
    """The chat that a call is for."""
    return None if (chat := params.get("chat_id")) is None else str(chat)


def for_supergroup(params: Params, new_id: int) -> Params | None:
    """The same call for the supergroup that its chat became, or None if there is no such call.

    A supergroup numbers its messages anew, so an old number would name some other message.
    """
    if "from_chat_id" not in params and any(n in params for n in ("message_id", "message_ids")):
        return None
    moved = params | {"chat_id": new_id}
    moved.pop("reply_to_message_id", None)
    quoted = moved.get("reply_parameters")
    if not isinstance(quoted, dict) or chat_of(quoted) in (None, chat_of(params)):
        moved.pop("reply_parameters", None)
    return moved


async def read_files(files: dict[str, File]) -> Uploads:
    """Raises a permanent `PublishError` if one cannot be read."""
    uploads: Uploads = {}
    for part, file in files.items():
        source = file._source  # noqa: SLF001
        try:
            data = source if isinstance(source, bytes) else await anyio.Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise PublishError(
                f"a File cannot be read ({describe(error):.300}): give it bytes, or a file's path",
                permanent=True,
            ) from None
        uploads[part] = file.name, data
    return uploads


def _simplified(value: Any, files: dict[str, File] | None) -> Any:
    if isinstance(value, dict):
        return {name: _simplified(item, files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_simplified(item, files) for item in value]
    if isinstance(value, File) and files is not None:
        files[part := f"file{len(files)}"] = value
        return f"attach://{part}"
    if isinstance(value, File | bytes | bytearray | memoryview) or hasattr(value, "read"):
        raise ArgumentTypeError(
            f"{type(value).__name__} cannot be sent like this: to upload it, pass "
            "File(data_or_path, name) to TelegramPublisher.call"
        )
    if type(value).__module__.startswith("aiogram."):
        if type(value).__name__ == "Default":  # stands for a setting of aiogram's own Bot
            return None
        if hasattr(value, "model_dump"):
            return _simplified(value.model_dump(by_alias=True, exclude_none=True), files)
    return value
