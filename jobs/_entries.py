"""What is kept of a job and of its queue, and the sorted sets in which a job is listed.

A job's `state` is what users see. Its `pool` says what the queue will do with it next.

Times are epoch milliseconds, and 0 or "" stands for none. The fields, their order and the sets'
names are a stored format, and docs/formats.md explains each. New fields go last.
"""

from typing import Literal

import msgspec

from headrace.jobs._status import State

Pool = Literal[
    "",  # It is being made.
    "dependent",  # on the jobs of its `after`
    "delayed",  # until `due`, when it joins the queue
    "behind",  # an earlier job of its key
    "ready",  # for the next worker with room
    "parked",  # until its owner has fewer jobs with workers
    "held",  # by a worker
    "waiting",  # until `due`, for its next attempt
    "postponed",  # until `due`, by `RetryLater`
    "ended",  # and nobody has published that yet
    "announcing",  # A worker is publishing its end.
    "done",
]

VERSION = 3
TOP_PRIORITY = 1_000_000
PAGE = 100  # ids in each stored page of a job's `after`
HOLDS_KEY = frozenset({"behind", "ready", "parked", "held", "waiting", "postponed"})
NOT_DUE = frozenset({"dependent", "delayed", "postponed"})
COUNTED_SETS = ("ready", "blocked", "state:queued", "state:running", "state:delayed")


class JobEntry(msgspec.Struct, array_like=True):
    """A job, without its parts: the request, the result and other long text."""

    id: str
    number: int
    since: int
    state: State = "queued"
    pool: Pool = ""
    priority: int = 0
    owner: str = ""
    key: str = ""
    stored: bool = False
    place: str = ""
    round: int = 0
    late: bool = False
    entered: int = 0
    due: int = 0
    deadline: int = 0
    forget_at: int = 0
    holder: str = ""
    ticket: str = ""
    run: str = ""
    started: int = 0
    attempts: int = 0
    crashes: int = 0
    handed_back: str = ""
    stage: str = ""
    error: str = ""
    notify_at: int = 0
    notifier_lease: str = ""
    stale: bool = False
    notified: str = ""
    quiet_until: int = 0
    submitted: int = 0
    ended: int = 0
    worker: str = ""
    size: int = 0
    superseded: bool = False
    inputs: int = 0
    cursor: int = 0
    awaits: str = ""
    pins: int = 0
    follow_up: bool = False

    @property
    def place_in_queue(self) -> str:
        """As `place`, but nothing overtakes a job that a worker holds."""
        return "0" + self.place[1:] if self.pool == "held" else self.place

    @property
    def check_at(self) -> int:
        """When it is next to be followed up, woken, expired or forgotten."""
        times = int(self.follow_up), self.due, self.deadline, self.forget_at
        return min(filter(None, times), default=0)

    def parts(self) -> list[str]:
        """The names of the parts that it may have."""
        has = {"result": self.state == "done", "traceback": self.error, "request": True}
        names = [name for name in has if has[name]] + ["superseded"] * self.superseded
        return names + [f"after{page}" for page in range(-(-self.inputs // PAGE))]

    def listings(self) -> dict[str, str]:
        """The sets that it belongs in, each with the text that it is sorted by there."""
        pool, number, sets = self.pool, f"{self.number:012}", {}
        if pool:
            state = "delayed" if pool in NOT_DUE else self.state
            sets[f"state:{state}"] = age = f"{self.since:013}{number}"
            if self.owner:
                sets[f"owner:{state}:{self.owner}"] = age
        if pool in HOLDS_KEY:
            if self.key:
                sets[f"key:{self.key}"] = f"{self.entered:012}"
            if pool == "ready":
                sets["ready"] = self.place
            elif pool not in ("waiting", "postponed") and self.state == "queued":
                sets["blocked"] = self.place_in_queue
            if self.owner and pool in ("parked", "held"):
                sets[f"{pool}:{self.owner}"] = self.place
        elif pool == "ended":
            sets["ended"] = number
        elif pool in NOT_DUE and self.key:
            sets[f"later:{self.key}"] = number
        if self.awaits:
            sets[f"after:{self.awaits}"] = number
        if self.holder:
            sets[f"member:{self.holder}"] = number
        if check_at := self.check_at:
            sets["checks"] = f"{check_at:014}{number}"
        if self.notify_at:
            sets["news"] = f"{self.notify_at:014}{number}"
        return sets


class QueueEntry(msgspec.Struct):
    """A queue as a whole."""

    version: int = VERSION
    number: int = 0
    next_check: int = 0
    last_end: int = 0
    paused: str = ""
    members: dict[str, int] = {}
    tallies: dict[str, dict[str, int]] = {}
