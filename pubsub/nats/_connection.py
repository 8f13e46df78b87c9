"""A connection to NATS, and JetStream's requests on it.

The requests are plain JSON, since the client's JetStream layer rounds times to microseconds.
"""

import asyncio
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.errors import NoRespondersError, NoServersError

from headrace import ArgumentError, BrokerError
from headrace.lowlevel import describe
from headrace.pubsub._addresses import escape_name

SECOND = 10**9
FOREVER = 10**9  # The link times each step.

# JetStream's codes for a missing consumer, message and stream, and for a write that came too late.
_ABSENT = (10014, 10037, 10059, 10071)
_SUBJECT = re.compile(r"(?!\$|_INBOX\.|_headrace)([^\0- .*>\s\ud800-\udfff]+(\.(?!$)|\Z))+")
_UNFIT_IN_NAME = re.compile(r"[^\w-]", re.ASCII)
_FRAMING = 16  # the bytes around a block of headers


def name_for(argument: str, name: str) -> str:
    """A topic's or a group's name, as a stream's or a consumer's. A topic must be one subject."""
    escaped = escape_name(argument, name, _UNFIT_IN_NAME, "~", 200)
    if argument == "topic" and not _SUBJECT.fullmatch(name):
        raise ArgumentError(
            f"{name!r} cannot be a topic on NATS: use words with single dots between them, "
            "with no space, * or >, and do not begin with $, _INBOX or _headrace"
        )
    return escaped


def nanoseconds_of(time: str) -> int:
    """A time as JetStream writes it, in epoch nanoseconds. Before 1970 it is 0."""
    whole, _, fraction = time.rstrip("Z").partition(".")
    seconds = int(datetime.fromisoformat(f"{whole}Z").timestamp())
    return max(seconds * SECOND + int(fraction.ljust(9, "0")), 0)


class Connection:
    """Makes streams as they are needed, with `replicas` copies.

    Attributes:
        sizes: For each topic whose stream is known to exist, the largest message that it takes.
    """

    def __init__(self, settings: dict[str, Any], replicas: int) -> None:
        self.client = Client()
        self.sizes: dict[str, int] = {}
        self._had_stream: set[str] = set()
        self._settings = settings
        self._replicas = replicas

    async def open(self, on_lost: Callable[[str], None]) -> None:
        """Connect and log in, trying each server."""
        errors: list[Exception] = []

        async def failed(error: Exception) -> None:
            errors.append(error)
            if self.client.is_connected:
                on_lost(describe(error))

        async def closed() -> None:
            on_lost(describe(e) if (e := self.client.last_error) else "the connection was lost")

        once: dict[str, Any] = {"allow_reconnect": False, "max_reconnect_attempts": 1}
        try:
            await self.client.connect(
                **self._settings, **once, reconnect_time_wait=0, error_cb=failed, closed_cb=closed
            )
        except NoServersError:
            raise errors[-1] from None

    async def aclose(self) -> None:
        """Disconnect."""
        await self.client.close()

    async def ping(self) -> None:
        """Raise `BrokerError` if JetStream is off."""
        await self.call("INFO")

    async def call(self, request: str, **body: Any) -> Any:
        """JetStream's reply, or None if the request's stream, consumer or message is missing."""
        return await self.request(f"$JS.API.{request}", msgspec.json.encode(body) if body else b"")

    async def request(self, subject: str, body: bytes, headers: Any = None) -> Any:
        """As `call`, on any subject. A write that expected another revision gives None too."""
        try:
            reply = await self.client.request(subject, body, FOREVER, headers=headers)
        except NoRespondersError:
            raise BrokerError("JetStream does not answer: it is off, or has no leader") from None
        if error := (found := msgspec.json.decode(reply.data)).get("error"):
            if error.get("err_code") in _ABSENT:
                return None
            raise BrokerError(f"JetStream refused: {error.get('description')}")
        return found

    async def listed(self, request: str, field: str) -> list[Any]:
        """The items in all pages of a list."""
        items: list[Any] = []
        while (page := await self.call(request, offset=len(items))) and page[field]:
            if len(items := items + page[field]) >= page["total"]:
                break
        return items

    async def groups_of(self, stream: Any) -> list[Any]:
        """The descriptions of a stream's durable consumers."""
        found = await self.listed(f"CONSUMER.LIST.{stream['config']['name']}", "consumers")
        return [each for each in found if each["config"].get("durable_name")]

    async def store_consumer(self, verb: str, consumer: str, config: dict[str, Any]) -> Any:
        """Make or update a consumer, named `stream.name`, and return its description."""
        request, stream = f"CONSUMER.{verb}.{consumer}", consumer.partition(".")[0]
        if made := await self.call(request, stream_name=stream, config=config):
            return made
        raise BrokerError(f"the stream {stream!r} has been deleted")

    async def time_at(self, stream: str, sequence: int) -> int | None:
        """When a message was stored, in epoch nanoseconds, or None if it is gone."""
        found = await self.call(f"STREAM.MSG.GET.{stream}", seq=sequence)
        return nanoseconds_of(found["message"]["time"]) if found else None

    async def find_stream(self, topic: str) -> Any:
        """The description of the stream that stores the topic, whoever made it, or None."""
        names = (await self.call("STREAM.NAMES", subject=topic))["streams"]
        self._had_stream.update([topic] if names else [])
        return await self.call(f"STREAM.INFO.{names[0]}") if names else None

    async def stream(self, topic: str, name: str | None = None, **config: Any) -> Any:
        """As `find_stream`, but it makes the stream if there is none."""
        if (found := await self.find_stream(topic)) is None:
            # NATS 2.9 deletes a stream's files last, and with them those of one made too soon.
            await asyncio.sleep(0.5 if topic in self._had_stream else 0)
            name = name or name_for("topic", topic)
            config |= {"subjects": [topic], "storage": "file", "num_replicas": self._replicas}
            found = await self.call(f"STREAM.CREATE.{name}", name=name, **config)
            self._had_stream.add(topic)
        return found

    async def max_size(self, topic: str) -> int:
        """The largest message that the topic takes. It makes the stream if there is none."""
        limits = self.client.max_payload, (await self.stream(topic))["config"]["max_msg_size"]
        self.sizes[topic] = min(limit for limit in limits if limit > 0) - _FRAMING
        return self.sizes[topic]
