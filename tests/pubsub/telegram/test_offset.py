from hypothesis import given
from hypothesis import strategies as st

from headrace.pubsub.telegram._offset import Unconfirmed
from headrace.pubsub.telegram._updates import Event, Update

STEPS = st.tuples(
    st.sampled_from(["arrive", "arrive", "finish", "poll", "poll", "expire"]), st.integers(0, 9)
)


@given(st.lists(STEPS, max_size=200))
def test_each_update_is_given_out_once_and_confirmed_only_when_finished(steps):
    unconfirmed, queue, last, given_out, owed = Unconfirmed(), [], 0, [], {}

    def poll(limit):
        confirmed = [number for number in queue if number < unconfirmed.offset]
        assert all(number in given_out and number not in owed for number in confirmed)
        del queue[: len(confirmed)]
        shown = [Update(number, "message", Event(), b"") for number in queue[:limit]]
        for update in unconfirmed.merge(shown):
            assert update.id not in given_out
            given_out.append(update.id)
            owed[update.id] = update
            update.owed = 1

    for step, n in steps:
        if step == "arrive":
            queue.append(last := last + 1 + n)
        elif step == "finish" and owed:
            owed.pop(list(owed)[n % len(owed)]).owed = 0
        elif step == "expire" and queue:
            del queue[n % len(queue)]
        elif step == "poll":
            poll(1 + n)
    for _ in range(len(steps) + 1):
        while owed:
            owed.popitem()[1].owed = 0
        poll(10)
    assert not queue
    assert given_out == sorted(given_out)
