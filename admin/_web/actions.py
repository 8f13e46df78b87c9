"""What the page can do. Each action makes a plan, which is shown as a question, and then run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from headrace import ArgumentError, HeadraceError
from headrace.admin._entries import Choice
from headrace.admin._search import moment
from headrace.admin._web.pages import entry_of, tally_of
from headrace.admin._web.rendering import shown
from headrace.admin._web.visit import Visit, link
from headrace.admin.text import counted
from headrace.backend import decode_text, encode_text

_LARGEST_EDIT = 1024 * 1024
_MOST_JOBS_CHECKED = 1000


@dataclass(frozen=True, slots=True)
class Plan:
    """An action that is ready to run.

    Attributes:
        question: Says how many messages it will touch.
        run: Does it, and says what came of it.
        back: Where to go afterwards, or instead.
        fields: What the answer must carry, to make this same plan again.
        edits: A field that the person may change first: its name, label and text.
    """

    question: str
    detail: str
    button: str
    run: Callable[[], Awaitable[str]]
    back: str
    fields: dict[str, object] = field(default_factory=dict)
    edits: tuple[str, str, str] | None = None


def _fields(visit: Visit, *names: str) -> dict[str, object]:
    return {name: visit.all(name) for name in names}


async def _cancel_delayed(visit: Visit) -> Plan:
    topic, timer = visit["topic"], visit.get("timer")
    uuid = None if timer else visit["uuid"]

    async def run() -> str:
        if await visit.admin.cancel_delayed(topic, uuid, timer=timer):
            return "Cancelled 1 delayed message."
        return "That message is no longer delayed."

    detail = f"{timer or uuid} will never join {topic}."
    back, fields = link("delayed", topic=topic), _fields(visit, "topic", "timer", "uuid")
    return Plan("Cancel 1 delayed message?", detail, "Cancel it", run, back, fields)


async def _on_stuck(is_retry: bool, visit: Visit) -> Plan:
    admin, topic, position = visit.admin, visit["topic"], visit["position"]
    key, group = visit.get("key"), visit["group"]
    found = await (admin.find_stuck(topic, key, group) if key else admin.stuck(topic, group))
    if (stuck := next((each for each in found if each.head.position == position), None)) is None:
        raise HeadraceError("that message is no longer stuck")
    name, to = stuck.head.key or position, visit.get("to") or f"{topic}.poison"
    back, fields = link("stuck"), _fields(visit, "topic", "group", "key", "position")

    async def retry() -> str:
        return f"{name} is {'due now' if await admin.retry_stuck(stuck) else 'no longer stuck'}."

    async def poison() -> str:
        if await admin.poison_stuck(stuck, to):
            return f"Poisoned 1 message to {to}, and {name} moves on."
        return f"No replica of {stuck.group} has acted yet. The order stands for an hour."

    if is_retry:
        return Plan("Retry 1 message?", f"{name} will be due now.", "Retry", retry, back, fields)
    behind = counted(stuck.head.behind, "later message")
    detail = f"{stuck.group} will skip it, and go on with {behind} of {name}."
    edits = ("to", "Poison topic", to) if shown(to) == to else None
    return Plan("Poison 1 message?", detail, "Poison it", poison, back, fields, edits)


async def _on_entries(is_requeue: bool, visit: Visit) -> Plan:
    """The plan holds the time of its newest entry, so that it spares those that come later."""
    topic, kind, ids = visit["topic"], visit.get("kind"), frozenset(visit.all("id"))
    if not ids and not visit.get("all"):
        raise ArgumentError("no entry is selected")
    first, last, count = visit.number("first"), visit.number("last"), len(ids)
    if not last:
        tally, is_counted = await tally_of(visit)
        times = [
            mark.poisoned_at_ms
            for mark, row in tally.rows.items()
            if kind in (None, row.kind) and (mark.id in ids or not ids)
        ]
        if not is_counted and (not ids or len(times) < len(ids)):
            raise ArgumentError("the entries are still being counted: try again in a moment")
        if not times:
            raise HeadraceError("those entries have been dealt with already")
        first, last, count = min(times), max(times), len(times)
    choice = Choice(
        ids, kind=kind, since=moment((first - 1) / 1000), until=moment((last + 1) / 1000)
    )
    back, messages = link("poison"), counted(count, "message")
    fields = _fields(visit, "topic", "kind", "id", "all") | {"first": first, "last": last}

    async def drop() -> str:
        return f"Dropped {counted(await visit.admin.poison(topic).drop(choice), 'message')}."

    if is_requeue:
        detail = "Each goes to the end of its topic, for the group that failed it."
        run = partial(_requeue, visit, choice, None)
        return Plan(f"Requeue {messages}?", detail, "Requeue", run, back, fields)
    detail = "They will never be handled, and will be listed no more."
    return Plan(f"Drop {messages}?", detail, "Drop", drop, back, fields)


async def _edit(visit: Visit) -> Plan:
    entry = await entry_of(visit)
    text = decode_text(entry.message.payload)
    if shown(text) != text or len(text) > _LARGEST_EDIT:
        raise ArgumentError(
            "this payload is large, or holds a secret or bytes that a page cannot show: "
            "use `headrace poison requeue --payload FILE`"
        )
    at = visit.number("at") / 1000
    choice = Choice([entry.id], since=moment(at - 0.001), until=moment(at + 0.002))
    payload = encode_text((visit.get("payload") or "").replace("\r\n", "\n"))
    return Plan(
        "Edit and requeue 1 message?",
        "It keeps its uuid, key and metadata.",
        "Requeue",
        partial(_requeue, visit, choice, payload),
        link("poison"),
        _fields(visit, "topic", "id", "at"),
        ("payload", "Payload", text),
    )


async def _requeue(visit: Visit, choice: Choice, payload: bytes | None) -> str:
    result = await visit.admin.poison(visit["topic"]).requeue(choice, payload=payload)
    left = (f" Left {count:,}: {obstacle}." for obstacle, count in result.left.items())
    return f"Requeued {counted(result.count, 'message')}.{''.join(left)}"


async def _retry_jobs(visit: Visit) -> Plan:
    admin, name, job_id, owner = visit.admin, visit["queue"], visit.get("id"), visit.get("owner")

    async def run() -> str:
        async with admin.queue(name) as queue:
            retries = admin.retries(queue)
            if job_id is not None:
                return f"Submitted again as {await retries.retry(job_id)}."
            made = [each async for each in retries.retry_all(owner)]
        left = f" Left {len(retries.left):,}: {retries.left[0]}." if retries.left else ""
        return f"Retried {counted(len(made), 'job')}.{left}"

    question, detail = "Retry 1 job?", "A new job gets the same request."
    if job_id is None:
        async with admin.queue(name) as queue:
            count, bound = (await queue.counts(owner))["failed"], "up to "
            if count <= _MOST_JOBS_CHECKED:
                count, bound = len(await admin.retries(queue).outstanding(owner)), ""
        question = f"Retry {bound}{counted(count, 'failed job')}?"
        detail = "Each is submitted as a new job, unless it has been retried before."
    fields = _fields(visit, "queue", "id", "owner")
    return Plan(question, detail, "Retry", run, link("queue", queue=name), fields)


async def _cancel_job(visit: Visit) -> Plan:
    name, job_id = visit["queue"], visit["id"]

    async def run() -> str:
        async with visit.admin.queue(name) as queue:
            return "Cancelled 1 job." if await queue.cancel(job_id) else "It had already ended."

    detail, back = f"If {job_id} is running, it is interrupted.", link("job", queue=name, id=job_id)
    return Plan("Cancel 1 job?", detail, "Cancel it", run, back, _fields(visit, "queue", "id"))


async def _on_intake(pauses: bool, visit: Visit) -> Plan:
    name, reason = visit["queue"], visit.get("reason") or "maintenance"

    async def run() -> str:
        async with visit.admin.queue(name) as queue:
            await (queue.pause_intake(reason) if pauses else queue.resume_intake())
        return "Intake is paused." if pauses else "Intake is open."

    back, fields = link("queue", queue=name), _fields(visit, "queue")
    if not pauses:
        return Plan(f"Resume {name}?", "It will take new jobs again.", "Resume", run, back, fields)
    detail = "New jobs will be refused. Those that are queued still run."
    return Plan(f"Pause {name}?", detail, "Pause", run, back, fields, ("reason", "Reason", reason))


async def _on_group(pauses: bool, visit: Visit) -> Plan:
    group, verb = visit["group"], "Pause" if pauses else "Resume"

    async def run() -> str:
        await (visit.admin.pause(group) if pauses else visit.admin.resume(group))
        return f"{verb}d {group}. Its replicas follow within seconds."

    detail = "Its messages will wait, in every replica, also after a restart. Running calls finish."
    detail = detail if pauses else "It will handle its messages again."
    return Plan(f"{verb} {group}?", detail, verb, run, link("replicas"), _fields(visit, "group"))


ACTIONS: dict[str, Callable[[Visit], Awaitable[Plan]]] = {
    "cancel-delayed": _cancel_delayed,
    "retry-stuck": partial(_on_stuck, True),
    "poison-stuck": partial(_on_stuck, False),
    "requeue": partial(_on_entries, True),
    "drop": partial(_on_entries, False),
    "edit": _edit,
    "retry-jobs": _retry_jobs,
    "cancel-job": _cancel_job,
    "pause-queue": partial(_on_intake, True),
    "resume-queue": partial(_on_intake, False),
    "pause-group": partial(_on_group, True),
    "resume-group": partial(_on_group, False),
}
