"""One library's jobs: all are submitted while the workers are held, and then the workers start."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

from benchmarks import job_roles
from benchmarks.contender import BY_CPU
from benchmarks.distance import one_millisecond_away
from benchmarks.environments import Environment, current
from benchmarks.job_contenders import Queue
from benchmarks.rounds import paired, rounded, sized
from benchmarks.trial import cpu_seconds, release, result_of, running, wait_at_starting_line


class Entrant(NamedTuple):
    kind: type[Queue]
    count: int
    where: Environment = current


class Rates(NamedTuple):
    """In jobs a second."""

    submitted: float
    done: float

    def __str__(self) -> str:
        return f"{rounded(self.submitted)} submitted, {rounded(self.done)} done"


def race(
    rounds: int,
    entrants: Mapping[str, Entrant],
    new_server: Callable[[], AbstractContextManager[str]],
    job: Callable,
    *,
    slots: int,
    workers: int = 1,
    distant: bool = False,
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each entrant's jobs submitted, and its jobs done, a second."""

    def trial(kind: type[Queue], count: int, where: Environment) -> Rates:
        with ExitStack() as stack:

            def start(role: Callable, url: str, number: int):
                return stack.enter_context(
                    running(partial(role, kind, url, job, number), where, True)
                )

            url, count = stack.enter_context(new_server()), sized(count)
            wait_at_starting_line([client := start(job_roles.client, url, count)])
            if distant:
                url = stack.enter_context(one_millisecond_away(url))
            wait_at_starting_line(
                fleet := [start(job_roles.worker, url, slots) for _ in range(workers)]
            )
            release([client])
            used = cpu_seconds(fleet)
            release([*fleet, client])
            submitting, working = result_of(client)
            if BY_CPU in os.environ:
                working = cpu_seconds(fleet) - used
            return Rates(count / submitting, count / working)

    rates = paired(rounds, {name: partial(trial, *entrant) for name, entrant in entrants.items()})
    submitted = {name: [each.submitted for each in series] for name, series in rates.items()}
    return submitted, {name: [each.done for each in series] for name, series in rates.items()}
