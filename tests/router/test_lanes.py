from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from headrace._engine.lanes import Lanes, Ticket


class LanesAgainstAList(RuleBasedStateMachine):
    """The model is a plain list, in which a ticket may start if no earlier one shares a key."""

    def __init__(self):
        super().__init__()
        self.lanes = Lanes()
        self.unreleased = []
        self.out = []

    def may_start(self):
        return [
            ticket
            for index, ticket in enumerate(self.unreleased)
            if ticket not in self.out
            and not any(set(ticket.keys) & set(other.keys) for other in self.unreleased[:index])
        ]

    @rule(keys=st.frozensets(st.sampled_from("abcd"), max_size=3))
    def add(self, keys):
        self.lanes.add(ticket := Ticket(), tuple(sorted(keys)))
        self.unreleased.append(ticket)

    @precondition(may_start)
    @rule()
    def pop_gives_the_oldest_that_may_start(self):
        expected = self.may_start()[0]
        assert self.lanes.pop() is expected
        self.out.append(expected)

    @precondition(lambda self: self.out)
    @rule(choice=st.integers(0, 100))
    def release(self, choice):
        ticket = self.out.pop(choice % len(self.out))
        self.unreleased.remove(ticket)
        self.lanes.release(ticket)

    @precondition(lambda self: self.out)
    @rule(choice=st.integers(0, 100))
    def resume(self, choice):
        self.lanes.resume(self.out.pop(choice % len(self.out)))

    @invariant()
    def runnable_is_counted(self):
        assert self.lanes.runnable == len(self.may_start())

    @invariant()
    def idle_keys_leave_no_trace(self):
        assert set(self.lanes._tails) == {key for t in self.unreleased for key in t.keys}


TestLanes = LanesAgainstAList.TestCase
