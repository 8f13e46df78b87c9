"""The checker of jobs, on records made by hand."""

import pytest

from tests.chaos.job_checker import check_jobs
from tests.chaos.record import JOBS, Announced, Began, Ended, Finished, Killed, Sent, Setup


def call(process, number, began, ended, succeeded=True):
    return [
        Began(began, process, JOBS, "k", number),
        Ended(ended, process, JOBS, "k", number, succeeded),
    ]


def history():
    """Two jobs of one key, which a worker runs at 10 s and at 20 s."""
    return [
        Setup("any", seed=1, messages=2),
        *(Sent(1.0, 0), Sent(1.0, 1)),
        *(*call("a", 0, 10, 11), *call("a", 1, 20, 21)),
        *(Finished(11.5, "a", 0), Finished(21.5, "a", 1)),
        *(Announced(0, "done"), Announced(1, "done")),
    ]


@pytest.mark.parametrize(
    "more",
    [
        [],
        [Announced(0, "done")],
        call("b", 0, 5, 6),
        [Began(5, "b", JOBS, "k", 0), Killed(6, "b")],
    ],
)
def test_repeats_before_a_job_has_ended_pass(more):
    assert check_jobs([*history(), *more]).passed


@pytest.mark.parametrize("gap", [Finished(21.5, "a", 1), Announced(1, "done")])
def test_a_job_with_no_end_is_lost(gap):
    verdict = check_jobs(event for event in history() if event != gap)
    assert (verdict.lost, verdict.passed) == ([1], False)


def test_a_result_must_come_from_a_call_that_succeeded():
    events = [*history(), *call("b", 1, 15, 16, succeeded=False), Finished(21.5, "b", 1)]
    assert check_jobs(events).lost == [1]


@pytest.mark.parametrize("more", [[Announced(1, "failed")], call("b", 1, 30, 31)])
def test_a_job_may_end_only_once(more):
    verdict = check_jobs([*history(), *more])
    assert (verdict.ended_twice, verdict.passed) == ([1], False)


@pytest.mark.parametrize(
    "more",
    [
        call("b", 0, 5, 10.5, succeeded=False),
        [Began(5, "b", JOBS, "k", 0)],
        [Began(5, "b", JOBS, "k", 0), Killed(20.5, "b")],
        call("b", 1, 5, 6, succeeded=False),
    ],
)
def test_a_keys_calls_may_neither_overlap_nor_overtake(more):
    verdict = check_jobs([*history(), *more])
    assert verdict.out_of_order
    assert not verdict.passed
