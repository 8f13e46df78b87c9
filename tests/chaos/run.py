"""One run: for each fault, a wave of messages, and the fault in the middle of it."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal

from tests.chaos.crew import Crew
from tests.chaos.faults import OF_A_WORKER, deal, holding_calls
from tests.chaos.feeder import Feeder
from tests.chaos.jobs import Submitter
from tests.chaos.orders import Orders
from tests.chaos.record import JOBS, TOPICS, Fault, Journal, Mishap, Setup
from tests.chaos.target import Scene, Target
from tests.chaos.targets import TARGETS

_HASTE = 0.25  # the share of faults that do not wait for the recovery from the one before
_LONGEST_WAIT_FOR_FEEDER = 3.0
_LONGEST_WAIT_FOR_WORK = 1.0
_LONGEST_RECOVERY = 300.0
_TIME_FOR_AN_ACK = 0.5


@dataclass(frozen=True)
class Plan:
    """The seed fixes the faults, their order, their victims and their lengths."""

    backend: str
    handler: str = "async"
    seed: int = 1
    messages: int = 100_000
    faults: int = 55
    kinds: Sequence[str] = ()  # all that the target has
    restarts: int = 10
    time_limit: float | None = None
    ack_early: bool = False

    @property
    def seconds_allowed(self) -> float:
        return self.time_limit or 120 + 15 * self.faults + self.messages / 200


def run(plan: Plan, directory: Path, on_fault: Callable[[Fault], None] = lambda _: None) -> None:
    """Carry the plan out, and leave its record and the workers' logs in an empty `directory`."""

    def orders(name: str, stage: str) -> Orders:
        buses = (
            target.url_for(name) if target.url_for else target.url,
            target.options,
            target.delay_url,
        )
        place = str(directory.absolute())
        load = plan.messages, plan.seed, plan.ack_early, plan.handler
        return Orders(name, stage, *buses, place, *load)

    with closing(Journal(directory, "run")) as journal, TARGETS[plan.backend]() as target:
        if unknown := set(plan.kinds) - set(target.faults):
            raise SystemExit(
                f"{plan.backend} has no fault {min(unknown)!r}: try {[*target.faults]}"
            )
        has_jobs = JOBS in target.stages
        handler = JOBS if has_jobs else plan.handler
        journal.write(Setup(plan.backend, plan.seed, plan.messages, bool(target.effects), handler))
        with ExitStack() as stack:
            crew = stack.enter_context(Crew(orders, journal))
            portal = stack.enter_context(start_blocking_portal())
            # Ten batches to a wave, so that a fault always finds publishes still to come.
            batch = math.ceil(plan.messages / plan.faults / 10)
            feeder = (Submitter if has_jobs else Feeder)(target, journal, plan.messages, batch)
            stack.callback(portal.start_task_soon(feeder.run).cancel)
            storm = Storm(plan, target, crew, feeder, partial(portal.call, feeder.all_through))
            try:
                storm.start_workers()
                kinds = deal(
                    plan.kinds or [*target.faults], plan.faults, plan.restarts, storm.chance
                )
                for index, kind in enumerate(kinds):
                    journal.write(fault := storm.strike(index, kind, journal))
                    on_fault(fault)
                if has_jobs:
                    storm.wait_for_calm(but_waiting=False)
                    portal.call(feeder.record_ends)
                storm.wind_down()
            except TimeoutError as error:
                journal.write(Mishap(str(error)))
        for topic in TOPICS if target.read else ():
            journal.write_all(target.read(topic))
        if target.effects:
            journal.write_all(target.effects())


class Storm:
    """Times the faults, so that each finds work in progress."""

    def __init__(
        self,
        plan: Plan,
        target: Target,
        crew: Crew,
        feeder: Feeder | Submitter,
        is_calm: Callable[[bool], bool],
    ) -> None:
        self.chance = random.Random(plan.seed)
        self._plan = plan
        self._target = target
        self._crew = crew
        self._feeder = feeder
        self._is_calm = is_calm
        self._deadline = time.monotonic() + plan.seconds_allowed

    def start_workers(self) -> None:
        for stage in [*self._target.stages] * self._target.replicas:
            self._crew.start(stage)

    def strike(self, index: int, kind: str, journal: Journal) -> Fault:
        plan, chance = self._plan, self.chance
        if chance.random() >= _HASTE:
            self.wait_for_calm(but_waiting=True)  # so that faults also meet keys that wait
        victim = chance.choice(self._crew.of(chance.choice(self._target.stages)))
        feeder, before = self._feeder, self._feeder.allowed
        feeder.allowed = half = plan.messages * (2 * index + 1) // (2 * plan.faults)
        self._wait(lambda: feeder.sent > before, _LONGEST_WAIT_FOR_FEEDER)
        progress = victim.progress
        self._wait(
            lambda: victim.progress > progress or feeder.sent == half, _LONGEST_WAIT_FOR_WORK
        )
        time.sleep(chance.uniform(0, 0.1))
        # Half of the wave was held back, so that the fault meets traffic however late it comes.
        feeder.allowed = plan.messages * (index + 1) // plan.faults
        scene = Scene(self._crew, victim, chance, journal)
        with ExitStack() as stack:
            if plan.ack_early:  # The fault must fall between an ack and its call's end.
                stack.enter_context(holding_calls(scene))
                time.sleep(_TIME_FOR_AN_ACK)
            began = time.time()
            self._target.faults[kind](scene)
        return Fault(kind, victim.stage if kind in OF_A_WORKER else None, began, time.time())

    def wind_down(self) -> None:
        self._feeder.allowed = self._plan.messages
        for stage in self._target.stages:
            self.wait_for_calm(but_waiting=False)
            self._target.settle(stage)
            for worker in self._crew.of(stage):
                self._crew.terminate(worker)

    def wait_for_calm(self, *, but_waiting: bool) -> None:
        if not self._wait(partial(self._is_calm, but_waiting), _LONGEST_RECOVERY, 0.25):
            raise TimeoutError(f"work was still left after a wait of {_LONGEST_RECOVERY:g} s")

    def _wait(self, condition: Callable[[], bool], longest: float, interval: float = 0.005) -> bool:
        give_up_at = time.monotonic() + longest
        while (now := time.monotonic()) < self._deadline:
            if (is_met := condition()) or now > give_up_at:
                return is_met
            time.sleep(interval)
        raise TimeoutError(f"the run did not finish within {self._plan.seconds_allowed:g} s")
