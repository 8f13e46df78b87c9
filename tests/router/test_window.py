import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import Backoff
from headrace._engine.window import MAX_BYTES, Window


def window_after(call_time, concurrency=1, prefetch=None):
    window = Window(concurrency, prefetch)
    window.record_calls(1, call_time)
    return window


def test_before_any_call_it_asks_for_one_message_a_worker():
    assert Window(8, None).room(0) == 8


@pytest.mark.parametrize(
    ("call_time", "concurrency", "expected"),
    [(1e-6, 1, 1000), (0.01, 1, 11), (0.01, 10, 110), (5.0, 4, 4), (1e-6, 800, 1600)],
)
def test_it_aims_at_a_tenth_of_a_second_of_work(call_time, concurrency, expected):
    assert window_after(call_time, concurrency).room(0) == expected


@pytest.mark.parametrize(
    ("call_time", "concurrency", "expected"),
    [(0.01, 1, 1000), (0.1, 100, 10), (0.001, 100, 100), (1e-6, 500, 500), (5.0, 2000, 2)],
)
def test_a_key_with_quick_calls_gets_more_than_a_workers_share(call_time, concurrency, expected):
    assert window_after(call_time, concurrency).key_share() == expected


def test_it_refills_once_a_third_is_free():
    window = window_after(1e-6)
    window.admit(700, 700)
    assert window.room(700) == 0
    for _ in range(100):
        window.withdraw(1)
    assert window.room(600) == 400


def test_messages_that_wait_for_a_key_count_against_the_cap_alone():
    window = window_after(5.0, concurrency=4)
    window.admit(990, 990)
    assert window.room(0) == 4
    window.admit(10, 10)
    assert (window.room(0), window.full) == (0, True)


def test_large_messages_shrink_the_fetch():
    window = window_after(1e-6)
    window.admit(1, 2**20)
    assert 60 <= window.room(0) <= 64


def test_acks_that_cannot_be_committed_stop_the_fetching():
    window = window_after(1e-6, prefetch=10)
    window.admit(10, 10)
    for _ in range(10):
        window.ack()
    assert window.room(0) == 0


@given(
    concurrency=st.integers(1, 100),
    prefetch=st.integers(1, 2000),
    call_time=st.floats(0, 100),
    held=st.integers(0, 2000),
    size=st.integers(0, 2**22),
    share=st.floats(0, 1),
)
def test_it_never_passes_its_caps_and_never_starves(
    concurrency, prefetch, call_time, held, size, share
):
    window = window_after(call_time, concurrency, prefetch)
    window.admit(held := min(held, prefetch), held * size)
    runnable = int(held * share)
    room = window.room(runnable)
    assert 0 <= room <= prefetch - held
    if held and room:
        assert window.bytes + room * size <= MAX_BYTES + 2 * size
    if runnable < concurrency and not window.full:
        assert room > 0


@given(failures=st.integers(1, 10_000))
def test_a_back_off_grows_to_its_maximum_and_jitter_only_shortens_it(failures):
    nominal = min(0.1 * 2 ** min(failures - 1, 20), 30)
    assert Backoff(jitter=0).delay(failures) == pytest.approx(nominal)
    assert 0.79 * nominal <= Backoff().delay(failures) <= nominal


def test_a_widened_window_stays_so_until_it_is_half_empty():
    window = Window(1, None)
    window.admit(800, 800)
    assert window.widen()
    window.admit(1, 1)
    assert window.free() == 2000 - 801
    for _ in range(400):
        window.ack()
    window.admit(1, 1)
    assert window.free() == 1000 - 402
