"""`headrace seek`: moving a group."""

from dataclasses import asdict
from datetime import datetime

from headrace.backend import ListsTopics, SeeksGroups, Start
from headrace.cli._broker import able_to, connected, groups_of
from headrace.cli._text import counted, report
from headrace.cli._times import with_offset


async def seek(
    url: str,
    topic: str,
    group: str,
    to: Start | datetime,
    *,
    dry_run: bool,
    create: bool,
    as_json: bool,
) -> None:
    """Move the group, and print how many messages that repeats and skips."""
    async with connected(url) as bus:
        seeker = able_to("move a group", SeeksGroups, bus)
        if isinstance(bus, ListsTopics):  # A misspelt name would make a group that nobody reads.
            await groups_of(bus, topic, None if create else group)
        result = await seeker.seek(topic, group, to, dry_run=dry_run)
    place = to if isinstance(to, str) else with_offset(to)
    counts = f"repeat {counted(result.repeated, 'message', 'messages')} and skip {result.skipped:,}"
    if dry_run:
        summary = f"Moving {group} to {place} would {counts}. Nothing was changed."
    else:
        summary = f"Moved {group} to {place}. It will {counts}."
    report(summary, as_json, topic=topic, group=group, to=place, dry_run=dry_run, **asdict(result))
