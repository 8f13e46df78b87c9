from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.pubsub.kafka._watermark import Watermark

steps = st.lists(
    st.one_of(
        st.tuples(st.just("take"), st.integers(1, 8)),
        st.tuples(st.just("finish"), st.integers(0, 100)),
        st.tuples(st.just("finish"), st.integers(0, 100)),
        st.tuples(st.just("restart"), st.just(0)),
    ),
    min_size=10,
    max_size=80,
)


def items(*offsets):
    return {offset: object() for offset in offsets}


@settings(max_examples=300)
@given(st.sets(st.integers(0, 80), min_size=5).map(sorted), steps)
def test_it_agrees_with_a_set_of_finished_offsets_across_restarts(log, steps):
    watermark, finished, handed_out = Watermark(0), set(), {}
    for step, number in steps:
        if step == "take":
            ahead = [offset for offset in log if offset >= watermark.position]
            position = ahead[number] if number < len(ahead) else log[-1] + 1
            due = watermark.open(items(*ahead[:number]), position)
            assert list(due) == [offset for offset in ahead[:number] if offset not in finished]
            handed_out |= due
        elif step == "restart":
            watermark, handed_out = Watermark(watermark.offset, watermark.note()), {}
        elif unfinished := [offset for offset in handed_out if offset not in finished]:
            offset = unfinished[number % len(unfinished)]
            watermark.finish({offset: handed_out[offset]})
            finished.add(offset)
        lowest = min(handed_out.keys() - finished, default=watermark.position)
        assert watermark.offset == lowest
        assert all(offset in finished for offset in log if offset < watermark.offset)
        assert watermark.held_back == sum(o > lowest for o in handed_out.keys() & finished)


@given(st.permutations([1, 2, 7, 9]))
def test_offsets_with_gaps_finished_in_any_order_reach_the_end(order):
    watermark = Watermark(0)
    opened = watermark.open(items(1, 2, 7, 9), 10)
    for offset in order:
        assert watermark.offset <= offset
        watermark.finish({offset: opened[offset]})
    assert (watermark.offset, watermark.note()) == (10, "")


def test_an_item_from_an_earlier_delivery_finishes_nothing():
    watermark = Watermark(0)
    watermark.open(items(0), 1)
    watermark.finish(items(0))
    assert watermark.offset == 0


def test_a_note_that_would_be_too_long_forgets_only_finished_work():
    watermark = Watermark(0)
    opened = watermark.open(items(*range(5000)), 5000)
    watermark.finish({offset: opened[offset] for offset in range(1, 5000, 2)})
    assert len(watermark.note()) <= 4096
    due = Watermark(0, watermark.note()).open(items(*range(5000)), 5000)
    assert set(range(0, 5000, 2)) <= due.keys()
    assert 1 not in due


@given(st.text() | st.sampled_from(["headrace/1 4 1+2", "headrace/2 3 1+2"]))
def test_a_note_that_is_foreign_newer_or_for_another_offset_skips_nothing(note):
    assert list(Watermark(3, note).open(items(*range(3, 10)), 10)) == list(range(3, 10))
