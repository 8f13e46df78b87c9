"""`headrace asyncapi`: a router's topics and payloads, as an AsyncAPI 3 document."""

import inspect
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import anyio
import msgspec

from headrace import Handler, Message, Router
from headrace.cli._schemas import Schemas
from headrace.cli._target import load
from headrace.cli._text import json_line
from headrace.lowlevel import events_in, functions_of, handler_context, router_context
from headrace.middlewares import Reply

Object = dict[str, Any]
Payloads = list[tuple[str | None, Any]]
"""Types, each with its event's name if it has one. `Message` stands for any payload."""


def asyncapi(reference: str) -> None:
    """Print the document, without starting the router."""
    with redirect_stdout(sys.stderr):  # What the user's code prints is no part of the document.
        document = _Document(anyio.run(load(reference))).build()
    print(msgspec.json.format(json_line(document)))


class _Document:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._schemas = Schemas()
        self._channels: Object = {}
        self._operations: Object = {}
        self._channel_ids: dict[str, str] = {}
        self._message_ids: dict[tuple[str, str], str] = {}

    def build(self) -> Object:
        for handler in self._router.handlers.values():
            self._add(handler)
        return {
            "asyncapi": "3.0.0",
            "info": {"title": self._router.name, "version": "unversioned"},
            "channels": self._channels,
            "operations": self._operations,
            "components": {"schemas": self._schemas.components},
        }

    def _add(self, handler: Handler) -> None:
        context, functions = handler_context(handler), functions_of(handler)
        topic, publish_to = context.info.subscribe_topic, context.info.publish_topic
        takes: Payloads = []
        gives: Payloads = []
        for function in functions:
            kind, returns = function.takes, function.returns()
            if (
                function.reads == "json"
            ):  # A job's text is JSON too, and its result is not published.
                kind, returns = Annotated[Any if kind is Message else kind, "JSON"], NoneType
            takes += list(function.events.items()) or [(None, kind)]
            for result in _elements(returns) if function.reads == "batch" else [returns]:
                gives += _outputs(result)
        receive = {"action": "receive", **self._on(topic, takes), "x-group": context.info.group}
        if len(functions) == 1 and inspect.isroutine(func := functions[0].func) and func.__doc__:
            receive["description"] = inspect.getdoc(func)
        for middleware in (*router_context(self._router).middlewares, *context.middlewares):
            if isinstance(middleware, Reply):
                replies = middleware.reply_topic or f"{topic}.replies"
                receive["reply"] = self._on(replies, gives or [(None, dict)])
        self._operations[_free_id(handler.name, self._operations)] = receive
        if publish_to is not None and gives:
            send = {"action": "send", **self._on(publish_to, gives)}
            self._operations[_free_id(f"{handler.name}.publish", self._operations)] = send

    def _on(self, topic: str, payloads: Payloads) -> Object:
        """References to a channel and to some of its messages, which are added if they are new."""
        channel = self._channel_ids.setdefault(topic, _free_id(topic, self._channels))
        messages = self._channels.setdefault(channel, {"address": topic, "messages": {}})[
            "messages"
        ]
        ids = []
        for name, kind in payloads:
            message = self._message(name, kind)
            free = _free_id(name or getattr(kind, "__name__", "payload"), messages)
            ids.append(self._message_ids.setdefault((topic, json_line(message)), free))
            messages[ids[-1]] = message
        return {
            "channel": {"$ref": (path := f"#/channels/{channel}")},
            "messages": [{"$ref": f"{path}/messages/{each}"} for each in dict.fromkeys(ids)],
        }

    def _message(self, name: str | None, kind: Any) -> Object:
        if kind in (Message, bytes):
            return {"contentType": "application/octet-stream"}
        if kind is str:
            return {"contentType": "text/plain", "payload": {"type": "string"}}
        message: Object = {"contentType": "application/json", "payload": self._schemas.of(kind)}
        if name is not None:
            headers = {"type": "object", "properties": {"name": {"const": name}}}
            message |= {"name": name, "headers": headers}
        return message


def _payloads(kind: Any) -> Payloads:
    """One for each event if it is a union of them, and otherwise the type as a whole."""
    events = events_in(kind)
    members = [get_args(m)[0] if get_origin(m) is Annotated else m for m in _members(kind)]
    is_events = events and all(each in (NoneType, *events.values()) for each in members)
    return list(events.items()) if is_events else [(None, kind)]


def _outputs(kind: Any) -> Payloads:
    """What is published for a result of this type."""
    outputs: Payloads = []
    for member in _members(kind):
        parts = [part for element in _elements(member) for part in _members(element)]
        is_several = parts and all(p is Message or _payloads(p)[0][0] for p in parts)
        for part in parts if is_several else [member]:
            if part is not NoneType and not (
                isinstance(part, type) and issubclass(part, Exception)
            ):
                outputs += _payloads(Message if part is Any else part)
    return outputs


def _members(kind: Any) -> tuple[Any, ...]:
    kind = getattr(kind, "__value__", kind)  # of a `type` statement
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _elements(kind: Any) -> list[Any]:
    """The types of the elements, if it is a container."""
    if kind is Any:
        return [Any]
    containers = [each for each in _members(kind) if get_origin(each) in (list, tuple, Sequence)]
    return [part for each in containers for part in get_args(each) if part is not ...]


def _free_id(name: str, taken: Collection[str]) -> str:
    """A key that needs no escaping in a reference."""
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name
