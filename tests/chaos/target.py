"""What a run needs of a backend, and what a fault is given."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tests.chaos.crew import Crew, Worker
from tests.chaos.record import STAGES, Applied, Journal, Stored


@dataclass(frozen=True)
class Scene:
    """What every fault can reach. `victim` is in the middle of its work."""

    crew: Crew
    victim: Worker
    chance: random.Random
    journal: Journal


Faults = Mapping[str, Callable[[Scene], None]]


@dataclass(frozen=True)
class Target:
    """A running backend.

    Attributes:
        options: For `from_url`.
        replicas: How many workers each stage has.
        faults: By name, all that can be done to it and to its workers.
        read: Gives all that a topic holds, using none of headrace's code.
        effects: Likewise the rows that the last stage wrote, if the backend has an inbox.
        delay_url: The bus on which delayed messages wait, if this one cannot delay.
        settle: Waits until the stage has acked everything, where the backlog cannot show that.
        stages: Those of the pipeline, or the one of a run of jobs, which has nothing to `read`.
        url_for: Gives the worker of that name a URL of its own.
    """

    url: str
    options: dict[str, float]
    replicas: int
    faults: Faults
    read: Callable[[str], Iterable[Stored]] | None
    effects: Callable[[], Iterable[Applied]] | None = None
    delay_url: str | None = None
    settle: Callable[[str], None] = lambda stage: None
    stages: Sequence[str] = tuple(STAGES)
    url_for: Callable[[str], str] | None = None
