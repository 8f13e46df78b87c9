"""`headrace graph`: which handler reads and writes which topic."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass

import anyio

from headrace import Router
from headrace.cli._target import load
from headrace.cli._text import print_json
from headrace.lowlevel import handler_context, router_context
from headrace.middlewares import PoisonQueue


@dataclass(frozen=True, slots=True)
class _Wiring:
    """One handler. The names are those that `--json` prints."""

    handler: str
    group: str | None
    topic: str
    publish_to: str | None
    poison_topics: list[str]
    schedule: str | None = None


def graph(reference: str, as_json: bool) -> None:
    """Print the router's wiring, without starting it."""
    with redirect_stdout(sys.stderr):  # What the user's code prints is no part of the diagram.
        router = anyio.run(load(reference))
    wirings = list(_wirings(router))
    if as_json:
        for wiring in wirings:
            print_json({k: v for k, v in asdict(wiring).items() if v or k != "schedule"})
    else:
        print("flowchart LR", *_mermaid(wirings), sep="\n    ")


def _wirings(router: Router) -> Iterator[_Wiring]:
    for handler in router.handlers.values():
        context = handler_context(handler)
        info = context.info
        middlewares = (*router_context(router).middlewares, *context.middlewares)
        poison = [queue.topic for queue in middlewares if isinstance(queue, PoisonQueue)]
        poison = [topic for topic in dict.fromkeys(poison) if topic != info.subscribe_topic]
        topic, zone = info.subscribe_topic, getattr(context.subscriber, "tz", None)
        schedule = f"{topic} ({zone})" if zone is not None else None
        yield _Wiring(info.name, info.group, topic, info.publish_topic, poison, schedule)


def _mermaid(wirings: list[_Wiring]) -> Iterator[str]:
    topics = (
        t for w in wirings for t in (w.schedule or w.topic, w.publish_to, *w.poison_topics) if t
    )
    nodes = {topic: f"t{number}" for number, topic in enumerate(dict.fromkeys(topics), 1)}
    for topic, node in nodes.items():
        is_schedule = any(wiring.schedule == topic for wiring in wirings)
        yield f"{node}(({_label(topic)}))" if is_schedule else f"{node}([{_label(topic)}])"
    for number, wiring in enumerate(wirings, 1):
        arrow = "-->" if wiring.group else "-->|broadcast|"
        source = nodes[wiring.schedule or wiring.topic]
        yield f"{source} {arrow} h{number}[{_label(wiring.handler)}]"
        if wiring.publish_to:
            yield f"h{number} --> {nodes[wiring.publish_to]}"
        for topic in wiring.poison_topics:
            yield f"h{number} -.->|poison| {nodes[topic]}"


def _label(name: str) -> str:
    """Quoted, with entity codes for whatever Mermaid could take for syntax or HTML."""
    return '"' + re.sub(r"[^\w .:/-]", lambda found: f"#{ord(found[0])};", name) + '"'
