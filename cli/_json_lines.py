"""JSON Lines as people save them, turned into messages."""

import codecs
import io
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from json import detect_encoding
from typing import IO

import anyio
import anyio.lowlevel
import msgspec

from headrace import ArgumentError, Message
from headrace.backend import TEXT_ERRORS

_CHUNK_BYTES = 256 * 1024
_LONGEST_LINE = 64 * 1024 * 1024
_PADDING = " \t\ufeff"  # Files that were joined have a byte order mark in the middle.
_NOT_TEXT = "not Unicode text; save the file as UTF-8"

_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_key = msgspec.json.Decoder(str | int).decode


@dataclass(frozen=True, slots=True, kw_only=True)
class Envelope:
    """What each payload is sent with."""

    key: str | None
    key_field: str | None
    metadata: Mapping[str, str]
    delay: float | None = None
    deliver_at: datetime | None = None

    def wrap(self, payload: bytes) -> Message:
        """The message. Raises `ArgumentError` if the payload lacks the key's field."""
        key = self.key if self.key_field is None else _key_in(payload, self.key_field)
        return Message(
            payload, key=key, metadata=self.metadata, delay=self.delay, deliver_at=self.deliver_at
        )


async def read_lines(source: IO[bytes], envelope: Envelope) -> AsyncIterator[dict[int, Message]]:
    """The non-blank lines by number, in batches as they arrive. `source` must be unbuffered.

    A bad line raises `ArgumentError`, after every line before it has been given.
    """
    number = 0
    async for texts in _text_lines(source):
        batch: dict[int, Message] = {}
        for text in texts:
            number += 1
            if len(text) <= _LONGEST_LINE and not text.strip(_PADDING).strip():
                continue
            try:
                batch[number] = envelope.wrap(_payload_of(text))
            except ArgumentError as error:
                if batch:
                    yield batch
                raise ArgumentError(f"line {number}: {error}") from None
        if batch:
            yield batch


def copy_lines(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy it all, or up to a line that `read_lines` is sure to refuse, which may never end."""
    unfinished = 0
    while unfinished <= 4 * (_LONGEST_LINE + 2) and (chunk := source.read(_CHUNK_BYTES)):
        target.write(chunk)
        unfinished = 0 if b"\n" in chunk or b"\r" in chunk else unfinished + len(chunk)


async def _text_lines(source: IO[bytes]) -> AsyncIterator[list[str]]:
    async def read() -> bytes:
        # Not in a thread: one that waits on a quiet pipe would outlast Ctrl-C.
        await (anyio.lowlevel.checkpoint() if source.seekable() else anyio.wait_readable(source))
        return source.read(_CHUNK_BYTES)

    chunk, rest = await read(), io.StringIO()
    # What cannot be decoded becomes a lone surrogate, which fails later, with its line's number.
    characters = codecs.getincrementaldecoder(detect_encoding(chunk))(TEXT_ERRORS)
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)

    def decode(data: bytes) -> str:
        try:
            return decoder.decode(data, final=not data)
        except UnicodeDecodeError:  # UTF-16 that is damaged, or cut short
            raise ArgumentError(_NOT_TEXT) from None

    while chunk:
        *lines, unfinished = decode(chunk).split("\n")
        if lines:
            lines[0], rest = rest.getvalue() + lines[0], io.StringIO()
            yield lines
        rest.write(unfinished)
        chunk = await read() if rest.tell() <= _LONGEST_LINE else b""
    yield (rest.getvalue() + decode(b"")).split("\n")


def _payload_of(text: str) -> bytes:
    if len(text) > _LONGEST_LINE:
        raise ArgumentError(f"longer than {_LONGEST_LINE:,} characters")
    try:
        payload = text.strip(_PADDING).encode()
        _check_syntax(payload)
    except UnicodeEncodeError:
        raise ArgumentError(_NOT_TEXT) from None
    except (msgspec.DecodeError, RecursionError) as error:
        hint = " (`jq -c '.[]'` makes such lines of an array)" if payload.startswith(b"[") else ""
        raise ArgumentError(f"{error}; each line must be one whole JSON value{hint}") from None
    return payload


def _key_in(payload: bytes, field: str) -> str:
    try:
        return str(_decode_key(_decode_fields(payload)[field]))
    except (KeyError, ValueError, RecursionError, msgspec.DecodeError):
        raise ArgumentError(
            f"--key-field needs a JSON object whose {field!r} is a string or a whole number"
        ) from None
