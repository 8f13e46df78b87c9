"""What is kept of a job and of its queue, and the sorted sets in which a job is listed.

A job's `state` is what users see. Its `pool` says what the queue will do with it next.

Times are epoch milliseconds, and 0 or "" stands for none. The fields, their order and the sets'
names are a stored format: see docs/jobs.md.
"""

from typing import Literal

import msgspec

from headrace.jobs._status import State

Pool = Literal[
    "",  # Its message is not known to be sent.
    "delayed",  # until `due`, when it joins the line
    "behind",  # an earlier job of its key
    "ready",  # for the next worker with room
    "parked",  # until its owner has fewer jobs with workers
    "held",  # by a worker
    "waiting",  # until `due`, for its next attempt
    "ended",  # and nobody has published that yet
    "announcing",  # A worker is publishing its end.
    "done",
]

TOP_PRIORITY = 1_000_000
HOLDS_KEY = frozenset({"behind", "ready", "parked", "held", "waiting"})
COUNTED_SETS = ("ready", "blocked", "state:queued", "state:running", "state:delayed")


class JobEntry(msgspec.Struct, array_like=True):
    """A job, without its request and result.

    Attributes:
        since: When it was submitted, or its delay ends.
        stored: Whether its request is.
        place: Sorts the jobs in the order in which they start.
        round: Its owner's turn, until it is first taken.
        late: Whether that round had begun when it joined.
        entered: Sorts the jobs of a key.
        ticket: Names the step in which `holder` took it, so that an earlier holder is ignored.
        run: Names its latest attempt, so that a repeated step counts once.
        handed_back: What the router knew of its message then. The store does not read it.
        news_at: When `on_change` is next to look at it, or the lease of `teller` ends.
        teller: The ticket under which it is being shown. It is `stale` if it has changed since.
        shown: What `on_change` noted. It sees no more before `quiet_until`, but for the end.
    """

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
    news_at: int = 0
    teller: str = ""
    stale: bool = False
    shown: str = ""
    quiet_until: int = 0

    @property
    def place_in_line(self) -> str:
        """As `place`, but nothing overtakes a job that a worker holds."""
        return "0" + self.place[1:] if self.pool == "held" else self.place

    @property
    def check_at(self) -> int:
        """When it is next to be woken, expired or forgotten."""
        return min(filter(None, (self.due, self.deadline, self.forget_at)), default=0)

    def listings(self) -> dict[str, str]:
        """The sets that it belongs in, each with the text that it is sorted by there."""
        pool, number, sets = self.pool, f"{self.number:012}", {}
        if pool:
            state = "delayed" if pool == "delayed" else self.state
            sets[f"state:{state}"] = age = f"{self.since:013}{number}"
            if self.owner:
                sets[f"owner:{state}:{self.owner}"] = age
        if pool in HOLDS_KEY:
            if self.key:
                sets[f"key:{self.key}"] = f"{self.entered:012}"
            if pool == "ready":
                sets["ready"] = self.place
            elif pool != "waiting" and self.state == "queued":
                sets["blocked"] = self.place_in_line
            if self.owner and pool in ("parked", "held"):
                sets[f"{pool}:{self.owner}"] = self.place
        elif pool == "ended":
            sets["ended"] = number
        if self.holder:
            sets[f"member:{self.holder}"] = number
        if check_at := self.check_at:
            sets["checks"] = f"{check_at:014}{number}"
        if self.news_at:
            sets["news"] = f"{self.news_at:014}{number}"
        return sets


class QueueEntry(msgspec.Struct):
    """A queue as a whole.

    Attributes:
        number: The last that was given out to put jobs in order.
        next_check: No job's `check_at` is earlier.
        members: When each worker's lease ends.
        tallies: The sums of `Ledger.tally`, for each five minutes.
    """

    number: int = 0
    next_check: int = 0
    last_end: int = 0
    paused: str = ""
    members: dict[str, int] = {}
    tallies: dict[str, dict[str, int]] = {}
