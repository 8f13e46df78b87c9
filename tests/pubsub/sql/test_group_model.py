"""Three members take random steps. A key is with one of them, from its first unacked message on."""

import random
from collections import defaultdict

import anyio
import pytest

from headrace.backend import HandBack
from tests.support.messages import numbered, numbers

pytestmark = pytest.mark.anyio

SHARE = 4


class Player:
    def __init__(self, bus):
        self._bus, self._held = bus, []

    @property
    def held(self):
        self._held = [message for message in self._held if not message.withdrawn]
        return self._held

    async def serve(self, task_status):
        """In a task of its own, since the members leave in any order."""
        async with self._bus.subscribe("t", group="g") as self.member:
            self.member.order_by(lambda message: message.key, lambda: SHARE)
            self._leave, self._left = anyio.Event(), anyio.Event()
            task_status.started()
            await self._leave.wait()
        self._left.set()

    async def leave(self):
        self._held = []
        self._leave.set()
        await self._left.wait()

    async def fetch(self, limit, seconds):
        with anyio.move_on_after(seconds):
            self._held += await self.member.fetch(limit)

    async def ack_one(self, dice):
        key = dice.choice(self.held).key
        first = next(message for message in self.held if message.key == key)
        await self.member.commit([first])
        self._held.remove(first)
        return first


@pytest.mark.parametrize("seed", range(3))
async def test_keys_stay_in_order_and_nothing_is_left_behind(bus, seed):
    dice, unacked, players = random.Random(seed), defaultdict(list), [Player(bus) for _ in range(3)]

    async def publish(start):
        messages = numbered(6, start, keys=dice.choice([0, 1, 3]))
        await bus.publish("t", *messages)
        for message in messages:
            unacked[message.key].append(int(message.payload))

    async def act(player, action):
        if action == "ack" and player.held:
            message = await player.ack_one(dice)
            unacked[message.key].remove(int(message.payload))
        elif action == "hand back" and player.held:
            message = dice.choice(player.held)
            later = player.held[player.held.index(message) + 1 :]
            behind = [each for each in later if each.key and each.key == message.key]
            leaving = HandBack(message, message.key, 0.0, 1, None, lambda: behind)
            await player.member.hand_back([leaving])
        elif action == "rejoin":
            await player.leave()
            await tasks.start(player.serve)
        else:  # Some are cancelled in mid-transaction.
            await player.fetch(dice.randint(1, 9), dice.choice([0.001, 0.003, 0.06]))

    def check():
        for key in unacked.keys() - {None}:
            runs = [run for p in players if (run := numbers(m for m in p.held if m.key == key))]
            assert runs in ([], *([unacked[key][:length]] for length in range(1, SHARE + 1)))
        everything = numbers(message for player in players for message in player.held)
        assert len(everything) == len(set(everything))

    actions = ["fetch"] * 4 + ["ack"] * 8 + ["hand back"] * 2 + ["rejoin"]
    async with anyio.create_task_group() as tasks:
        for player in players:
            await tasks.start(player.serve)
        for step in range(200):
            if step % 10 == 0:
                await publish(step)
            await act(dice.choice(players), dice.choice(actions))
            check()
        with anyio.fail_after(60):
            while any(unacked.values()):
                await act(dice.choice(players), "ack")
                check()
        tasks.cancel_scope.cancel()
    backlog = await bus.backlog("t", "g")
    assert (backlog.waiting, backlog.pending) == (0, 0)
