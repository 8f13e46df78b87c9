"""Lifecycle calls in any order leave no task behind and no message lost."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import wraps

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from headrace import Backoff, BrokerError, CloseTimeoutError, HeadraceError, Message, Router
from headrace.pubsub.memory import MemoryPubSub

NAMES = ["a", "b", "c"]
PATIENCE = 20.0

names = st.sampled_from(NAMES)
keys = st.lists(st.sampled_from(["x", "y", None]), min_size=1, max_size=6)
# How far the event loop gets before the next step: few turns catch a start or a close halfway.
turns = st.sampled_from([0, 1, 2, 3, 5, 8, 40])


class FragileBus(MemoryPubSub):
    """Subscribes and commits slowly enough to be interrupted, and refuses the `broken` groups."""

    def __init__(self):
        super().__init__()
        self.broken = set()
        self.subscriptions = 0

    @asynccontextmanager
    async def subscribe(self, topic, *, group=None, start=None):
        await spin(3)
        self.refuse_if_broken(group)
        async with super().subscribe(topic, group=group, start=start) as subscription:
            self.subscriptions += 1
            try:
                yield FragileSubscription(self, group, subscription)
            finally:
                self.subscriptions -= 1

    def refuse_if_broken(self, group):
        if group in self.broken:
            raise BrokerError("broken on purpose", permanent=True)


class FragileSubscription:
    def __init__(self, bus, group, inner):
        self.bus, self.group, self.inner = bus, group, inner

    async def fetch(self, limit):
        messages = await self.inner.fetch(limit)
        self.bus.refuse_if_broken(self.group)
        return messages

    async def commit(self, messages):
        await spin(3)
        await self.inner.commit(messages)


async def spin(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


def on_loop(method):
    """The loop runs only inside these methods, so that Hypothesis decides the interleaving."""

    @wraps(method)
    def run(self, **arguments):
        self.runner.run(asyncio.wait_for(method(self, **arguments), PATIENCE))

    return run


class Lifecycle(RuleBasedStateMachine):
    """Routers come and go on one bus. Each handler copies `in` to a topic of its own name."""

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.bus = FragileBus()
        self.published = []
        self.calls = []  # a future for each call in progress, which ends as its future does
        self.calls_wait = True
        self.tasks = []
        self.new_router(close_when_idle=True)

    def new_router(self, **options):
        self.router = Router("model", self.bus, close_pubsubs=False, **options)
        self.run = None

    def add_handler(self, name, concurrency=2):
        self.router.add_handler(
            name,
            self.copy,
            topic="in",
            publish_to=name,
            group=name,
            concurrency=concurrency,
            redelivery=Backoff(0, 0),
        )

    async def copy(self, message: Message) -> Message:
        if self.calls_wait:
            self.calls.append(call := asyncio.get_running_loop().create_future())
            try:
                await call
            finally:
                self.calls.remove(call)
        return Message(message.payload, key=message.key)

    def spawn(self, coroutine):
        self.tasks.append(task := asyncio.create_task(coroutine))
        return task

    def outputs(self, name):
        """The first copy of each."""
        return list(dict.fromkeys((m.key, m.payload) for m in self.bus.messages(name)))

    @initialize(first=st.sets(names, min_size=1), keys=keys, turns=turns)
    def begin(self, first, keys, turns):
        for name in sorted(first):
            self.add_handler(name)
        self.publish(keys=keys, turns=0)
        self.start(close_when_idle=True, turns=turns)

    @rule(keys=keys, turns=turns)
    @on_loop
    async def publish(self, keys, turns):
        for key in keys:
            self.published.append((key, payload := b"%d" % len(self.published)))
            await self.bus.publish("in", Message(payload, key=key))
        await spin(turns)

    @rule(close_when_idle=st.booleans(), turns=turns)
    @on_loop
    async def start(self, close_when_idle, turns):
        if self.router.is_closed:
            self.bus.broken.clear()
            self.new_router(close_when_idle=close_when_idle)
            self.add_handler(NAMES[0])
        self.run = self.run or self.spawn(self.router.run())
        await spin(turns)

    @rule(name=names, concurrency=st.integers(1, 3), start=st.booleans(), turns=turns)
    @on_loop
    async def add(self, name, concurrency, start, turns):
        with suppress(HeadraceError):  # The name is taken, or the router is closing.
            self.add_handler(name, concurrency)
        if start:
            self.spawn(self.router.run_handlers())
        await spin(turns)

    @rule(name=names, action=st.sampled_from(["stop", "pause", "resume"]), turns=turns)
    @on_loop
    async def steer(self, name, action, turns):
        if handler := self.router.handlers.get(name):
            getattr(handler, action)()
        await spin(turns)

    @rule(outcomes=st.lists(st.booleans(), min_size=1, max_size=4), turns=turns)
    @on_loop
    async def end_calls(self, outcomes, turns):
        waiting = [call for call in self.calls if not call.done()]
        for call, succeeds in zip(waiting, outcomes, strict=False):
            if succeeds:
                call.set_result(None)
            else:
                call.set_exception(ValueError("failed on purpose"))
        await spin(turns)

    @rule(name=names, turns=turns)
    def fail_subscription(self, name, turns):
        self.bus.broken.add(name)
        self.publish(keys=[None], turns=turns)

    @rule(timeout=st.sampled_from([None, 0]), turns=turns)
    @on_loop
    async def close(self, timeout, turns):
        self.spawn(self.router.close(timeout=timeout))
        await spin(turns)

    @rule(everything=st.booleans(), turns=turns)
    @on_loop
    async def cancel(self, everything, turns):
        """Cancel `run`, or with it every `close` and `run_handlers` that is under way."""
        for task in self.tasks if everything else filter(None, [self.run]):
            task.cancel()
        await spin(turns)

    @invariant()
    @on_loop
    async def nothing_is_committed_before_its_output_is_stored(self):
        for name in NAMES:
            if backlog := await self.bus.backlog("in", name):
                committed = len(self.published) - backlog.waiting - backlog.pending
                assert committed <= len(self.outputs(name))

    @invariant()
    def a_closed_router_holds_nothing(self):
        if self.router.is_closed:
            assert (self.calls, self.bus.subscriptions) == ([], 0)
            assert {h.state for h in self.router.handlers.values()} <= {"stopped", "failed"}

    def teardown(self):
        with self.runner:
            self.wind_down()
            assert asyncio.all_tasks(self.runner.get_loop()) == set()
            self.finish_with_a_new_router()
        for name in NAMES:
            outputs = self.outputs(name)
            assert set(outputs) == set(self.published)
            for key in "xy":
                assert of_key(key, outputs) == of_key(key, self.published)

    @on_loop
    async def wind_down(self):
        self.calls_wait = False
        for call in self.calls:
            if not call.done():
                call.set_result(None)
        with suppress(CloseTimeoutError):
            await self.router.close()
        for outcome in await asyncio.gather(*self.tasks, return_exceptions=True):
            if isinstance(outcome, Exception) and not is_ours(outcome):
                raise outcome
        assert self.bus.subscriptions == 0

    @on_loop
    async def finish_with_a_new_router(self):
        self.bus.broken.clear()
        self.new_router()
        for name in NAMES:
            self.add_handler(name)
        async with self.router:
            await self.bus.join()


def of_key(key, messages):
    return [payload for its_key, payload in messages if its_key == key]


def is_ours(error):
    if isinstance(error, ExceptionGroup):
        return all(map(is_ours, error.exceptions))
    return isinstance(error, HeadraceError)


def test_lifecycle_calls_in_any_order_leave_no_task_and_lose_no_message(logs):
    run_state_machine_as_test(
        Lifecycle, settings=settings(max_examples=150, stateful_step_count=25)
    )
