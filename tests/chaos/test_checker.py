"""The checker, on records made by hand."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.chaos import record
from tests.chaos.checker import check
from tests.chaos.record import (
    Applied,
    Began,
    Delayed,
    Dropped,
    Ended,
    Fault,
    Journal,
    Mishap,
    Sent,
    Setup,
    Stored,
)


def history(*, orders=(0, 1, 2), calls=(0, 1, 2), invoices=None, has_inbox=False):
    """Three messages of one key: sent at 1 s, invoiced from 10 s, and receipted from 20 s."""
    invoices = calls if invoices is None else invoices
    return [
        Setup("any", seed=1, messages=3, has_inbox=has_inbox),
        *(Sent(1.0, number) for number in range(3)),
        *(Stored(1.0, "orders", "k", number) for number in orders),
        *handled("invoice", calls, start=10),
        *(Stored(15.0, "invoices", "k", number) for number in invoices),
        *handled("receipt", invoices, start=20),
        *(Stored(25.0, "receipts", "k", number) for number in invoices),
    ]


def handled(stage, numbers, *, start, process="p", succeeded=True):
    for at, number in enumerate(numbers, start):
        yield Began(at, process, stage, "k", number)
        yield Ended(at + 0.5, process, stage, "k", number, succeeded)


def test_a_faultless_record_passes():
    assert check(history()).passed


@pytest.mark.parametrize(
    ("effects", "lost", "twice"),
    [([0, 1, 2], [], []), ([0, 2], [1], []), ([], [0, 1, 2], []), ([0, 1, 1, 2], [], [1])],
)
def test_each_message_must_have_exactly_one_effect(effects, lost, twice):
    verdict = check([*history(has_inbox=True), *map(Applied, effects)])
    assert (verdict.lost, verdict.applied_twice) == (lost, twice)
    assert verdict.passed == (not lost and not twice)


def test_repeats_are_counted_and_pass():
    verdict = check(history(calls=[0, 1, 0, 1, 2], invoices=[0, 1, 0, 2]))
    assert verdict.passed
    assert verdict.duplicated == {"orders": 0, "invoices": 1, "receipts": 1}
    assert verdict.repeated == {"invoice": 2, "receipt": 1}


@pytest.mark.parametrize(
    "gap", [{"orders": [0, 2]}, {"invoices": [0, 2]}, {"calls": [0, 2], "invoices": [0, 1, 2]}]
)
def test_a_message_that_is_missing_anywhere_is_lost(gap):
    verdict = check(history(**gap))
    assert (verdict.passed, verdict.lost) == (False, [1])


@pytest.mark.parametrize(
    ("disorder", "breach"),
    [
        ({"orders": [0, 2, 1], "calls": [0, 2, 1]}, "orders holds 2 before 1 of k"),
        (
            {"calls": [0, 2, 1], "invoices": [0, 1, 2]},
            "invoice began 2 of k before it had handled 1",
        ),
        ({"invoices": [0, 2, 1]}, "invoices holds 2 before 1 of k"),
    ],
)
def test_a_record_that_is_out_of_order_fails(disorder, breach):
    verdict = check(history(**disorder))
    assert (verdict.passed, verdict.out_of_order) == (False, [breach])


def test_a_failed_call_does_not_let_the_next_message_start():
    events = history(calls=[1, 0, 2], invoices=[0, 1, 2])
    events += handled("invoice", [0], start=5, succeeded=False)
    assert check(events).out_of_order == ["invoice began 1 of k before it had handled 0"]


def test_no_fault_excuses_two_calls_of_a_key_in_one_process():
    events = [*history(), Fault("SIGSTOP", "invoice", 0, 30)]
    assert check([*events, Began(11.2, "other", "invoice", "k", 0)]).passed
    after = events.index(Began(11, "p", "invoice", "k", 1)) + 1
    events.insert(after, Began(11.2, "p", "invoice", "k", 0))
    assert check(events).out_of_order == ["p ran 1 and 0 of k at once"]


@pytest.mark.parametrize("kind", ["kill -9", "SIGSTOP", "long stall", "lossy failover"])
def test_no_fault_excuses_an_overtaking(kind):
    assert not check([*history(calls=[0, 2, 1]), Fault(kind, "invoice", 0, 30)]).passed


@pytest.mark.parametrize(("invoices", "gone"), [([0, 2], 1), ([0, 2, 1], 0)])
def test_an_entry_that_the_broker_dropped_may_be_missing_or_late(invoices, gone):
    verdict = check([*history(invoices=invoices), Dropped(12.0, "invoices", 1)])
    assert (verdict.passed, verdict.gone, verdict.dropped["invoices"]) == (True, gone, 1)


@pytest.mark.parametrize(
    ("flaw", "dropped"),
    [
        ({"invoices": [0, 2]}, Dropped(12.0, "invoices", 0)),  # another message
        ({"invoices": [0, 2]}, Dropped(0.5, "orders", 1)),  # It came again, and was then lost.
        ({"invoices": [0, 2]}, Dropped(22.0, "receipts", 2)),
        ({"invoices": [0, 2, 1]}, Dropped(16.0, "invoices", 1)),  # only a repeat
        ({"calls": [0, 2, 1]}, Dropped(12.0, "invoices", 1)),  # Its input was kept.
    ],
)
def test_a_dropped_entry_excuses_nothing_else(flaw, dropped):
    assert not check([*history(**flaw), dropped]).passed


def test_a_delayed_message_takes_its_place_when_it_joins_the_topic():
    late = Delayed(0, 0.9, 0.9)
    assert check([*history(orders=[1, 0, 2], calls=[1, 0, 2]), late]).passed
    verdict = check([*history(orders=[1, 0, 2], calls=[0, 1, 2], invoices=[1, 0, 2]), late])
    assert verdict.out_of_order == ["invoice began 0 of k before it had handled 1"]


def test_a_delayed_message_excuses_no_other():
    verdict = check([*history(orders=[2, 0, 1], calls=[2, 0, 1]), Delayed(0, 0.9, 0.9)])
    assert verdict.out_of_order == ["orders holds 2 before 1 of k"]


@pytest.mark.parametrize(("latest", "passed"), [(0.6, False), (0.8, True), (None, True)])
def test_delayed_messages_join_in_the_order_of_their_due_times(latest, passed):
    assert check([*history(), Delayed(0, 0.7, 0.9), Delayed(1, 0.5, latest)]).passed == passed


def test_a_delayed_message_that_never_joins_is_lost():
    verdict = check([*history(orders=[0, 2], calls=[0, 2]), Delayed(1, 0.9, 0.9)])
    assert (verdict.passed, verdict.lost, verdict.early) == (False, [1], [])


@pytest.mark.parametrize(
    "flaw", [[Delayed(0, 1.01, 2)], [Delayed(0, 0.9, 1), Began(0.8, "other", "invoice", "k", 0)]]
)
def test_a_message_that_is_stored_or_handled_before_it_is_due_is_early(flaw):
    verdict = check([*history(), *flaw])
    assert (verdict.passed, verdict.early) == (False, [0])


def test_a_long_record_is_read_whole_with_the_setup_first(tmp_path):
    setup, sent = Setup("any", 1, 100_000), [Sent(1.0, number) for number in range(100_000)]
    for process, events in (("a-worker", sent), ("run", [setup])):
        with closing(Journal(tmp_path, process)) as journal:
            journal.write_all(events)
    assert list(record.read(tmp_path)) == [setup, *sent]


def test_recovery_lasts_until_all_that_was_sent_is_through():
    faults = [Fault("cut", None, 0, 0.5), Fault("cut", None, 4, 5), Fault("cut", None, 30, 31)]
    recoveries = check([*history(), *faults]).recoveries
    assert [(r.in_progress, r.seconds) for r in recoveries] == [(0, 0), (3, 20), (0, 0)]


def test_a_mishap_or_an_unsent_message_fails_the_run():
    assert not check([*history(), Mishap("a worker ended by itself")]).passed
    assert not check(event for event in history() if event != Sent(1.0, 2)).passed


def test_a_line_that_a_kill_cut_short_is_left_out(tmp_path):
    journal = Journal(tmp_path, "worker")
    journal.write(Sent(1.0, 7))
    journal.close()
    journal.path.write_bytes(journal.path.read_bytes() + b'["Sent",2.')
    assert list(record.read(tmp_path)) == [Sent(1.0, 7)]


def test_the_checker_imports_nothing_from_headrace():
    program = "import sys; sys.modules['headrace'] = None; import tests.chaos.report"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("kinds", "passed"),
    [(["SIGTERM"], False), (["SIGTERM", "failing keys"], False), (["SIGTERM", "kill -9"], True)],
)
def test_no_call_may_repeat_when_every_restart_is_graceful(kinds, passed):
    faults = [Fault(kind, "invoice", 11.0, 12.0) for kind in kinds]
    assert check([*history(), *faults]).passed
    assert check([*history(calls=[0, 1, 1, 2], invoices=[0, 1, 2]), *faults]).passed == passed


@pytest.mark.parametrize(("invoices", "lost"), [([0, 2], []), ([0, 2, 1], [1])])
def test_an_effect_may_be_missing_only_if_its_message_never_got_through(invoices, lost):
    events = [*history(invoices=invoices, has_inbox=True), Dropped(12.0, "invoices", 1)]
    assert check([*events, Applied(0), Applied(2)]).lost == lost
