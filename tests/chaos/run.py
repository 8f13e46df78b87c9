"""One run: for each fault, a wave of messages, and the fault in the middle of it."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal

from tests.chaos.crew import Crew
from tests.chaos.faults import OF_A_WORKER, deal
from tests.chaos.feeder import Feeder
from tests.chaos.record import STAGES, TOPICS, Fault, Journal, Mishap, Setup
from tests.chaos.target import Scene, Target
from tests.chaos.targets import TARGETS
from tests.chaos.worker import Orders

_HASTE = 0.25  # the share of faults that do not wait for the recovery from the one before
_LONGEST_WAIT_FOR_WORK = 1.0


@dataclass(frozen=True)
class Plan:
    """The seed fixes the faults, their order, their victims and their lengths."""

    backend: str
    seed: int = 1
    messages: int = 100_000
    faults: int = 55
    kinds: Sequence[str] = ()  # all that the target has
    restarts: int = 10
    time_limit: float = 600.0
    ack_early: bool = False


def run(plan: Plan, directory: Path, on_fault: Callable[[Fault], None] = lambda _: None) -> None:
    """Carry the plan out, and leave its record and the workers' logs in an empty `directory`."""

    def orders(name: str, stage: str) -> Orders:
        place = str(directory.absolute())
        return Orders(name, stage, target.url, target.options, place, plan.seed, plan.ack_early)

    with closing(Journal(directory, "run")) as journal, TARGETS[plan.backend]() as target:
        if unknown := set(plan.kinds) - set(target.faults):
            raise SystemExit(
                f"{plan.backend} has no fault {min(unknown)!r}: try {[*target.faults]}"
            )
        journal.write(Setup(plan.backend, plan.seed, plan.messages))
        with ExitStack() as stack:
            crew = stack.enter_context(Crew(orders, journal))
            portal = stack.enter_context(start_blocking_portal())
            feeder = Feeder(target, journal)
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
                storm.wind_down()
            except TimeoutError as error:
                journal.write(Mishap(str(error)))
        for topic in TOPICS:
            journal.write(*target.read(topic))
        journal.write(*target.effects())


class Storm:
    """Times the faults, so that each finds work in progress."""

    def __init__(
        self,
        plan: Plan,
        target: Target,
        crew: Crew,
        feeder: Feeder,
        is_calm: Callable[[bool], bool],
    ) -> None:
        self.chance = random.Random(plan.seed)
        self._plan = plan
        self._target = target
        self._crew = crew
        self._feeder = feeder
        self._is_calm = is_calm
        self._deadline = time.monotonic() + plan.time_limit

    def start_workers(self) -> None:
        for stage in [*STAGES] * self._target.replicas:
            self._crew.start(stage)

    def strike(self, index: int, kind: str, journal: Journal) -> Fault:
        plan, chance = self._plan, self.chance
        if chance.random() >= _HASTE:
            self._wait_for_calm(but_set_aside=True)  # so that faults also meet keys that wait
        victim = chance.choice(self._crew.of(chance.choice([*STAGES])))
        progress, give_up_at = victim.progress, time.monotonic() + _LONGEST_WAIT_FOR_WORK
        self._feeder.allowed = plan.messages * (2 * index + 1) // (2 * plan.faults)
        self._wait_until(lambda: victim.progress > progress or time.monotonic() > give_up_at, 0.005)
        time.sleep(chance.uniform(0, 0.1))
        # Half of the wave was held back, so that the fault meets traffic however late it comes.
        self._feeder.allowed = plan.messages * (index + 1) // plan.faults
        began = time.time()
        self._target.faults[kind](Scene(self._crew, victim, chance, journal))
        return Fault(kind, victim.stage if kind in OF_A_WORKER else None, began, time.time())

    def wind_down(self) -> None:
        self._feeder.allowed = self._plan.messages
        for stage in STAGES:
            self._wait_for_calm(but_set_aside=False)
            for worker in self._crew.of(stage):
                self._crew.terminate(worker)

    def _wait_for_calm(self, *, but_set_aside: bool) -> None:
        self._wait_until(partial(self._is_calm, but_set_aside), 0.1)

    def _wait_until(self, condition: Callable[[], bool], interval: float) -> None:
        while time.monotonic() < self._deadline:
            if condition():
                return
            time.sleep(interval)
        raise TimeoutError(f"the run did not finish within {self._plan.time_limit:g} s")
