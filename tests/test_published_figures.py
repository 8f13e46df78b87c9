"""The manual's figures are written from results, by the benchmarks and by the fault tests."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report, results
from benchmarks.rounds import Comparison, paired, session
from tests.chaos.job_checker import JobVerdict
from tests.chaos.record import Setup
from tests.chaos.report import with_figures
from tests.support import BrokerUnavailable

ROOT = Path(__file__).parents[1]
PAGE = "Before.\n<!-- figures: peers -->\nstale\n<!-- end -->\nAfter."
ROW = Comparison("Work", "msg/s", [2000, 3000, 4000], "a peer", [1000, 1000, 1000])
RESULT = results.Result("peers", "Peers", 3, "a machine", [], [ROW], [], is_full=True)


def test_the_benchmarks_page_shows_the_saved_results():
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert report.with_figures(page, results.load(ROOT / "benchmarks/results.json")) == page


def test_a_table_replaces_what_stood_in_its_place():
    page = report.with_figures(PAGE, {"peers": RESULT})
    assert "| Work | 3,000 msg/s | a peer: 1,000 | 3.00 (2.00\N{EN DASH}4.00) |" in page
    assert "stale" not in page
    assert "Not measured." in report.with_figures(page, {})


def test_figures_from_a_trial_run_are_not_published():
    with pytest.raises(SystemExit, match="peers was run with --scale"):
        report.with_figures(PAGE, {"peers": replace(RESULT, is_full=False)})


def test_saving_a_suite_keeps_the_others(tmp_path):
    for result in (RESULT, replace(RESULT, suite="jobs"), replace(RESULT, rounds=9)):
        results.save(result, tmp_path / "results.json")
    saved = results.load(tmp_path / "results.json")
    assert {name: result.rounds for name, result in saved.items()} == {"peers": 9, "jobs": 3}


@pytest.mark.parametrize(("error", "failed"), [(BrokerUnavailable, False), (ValueError, True)])
def test_a_contender_that_cannot_run_costs_no_other_result(error, failed, monkeypatch):
    def broken():
        raise error("no Go")

    monkeypatch.setattr(session, "notes", [])
    monkeypatch.setattr(session, "failed", False)
    assert paired(2, {"peer": broken, "headrace": lambda: 1.0}) == {"headrace": [1.0, 1.0]}
    [note] = session.notes
    assert "no Go" in note
    assert session.failed == failed


def test_a_fault_run_replaces_only_its_own_line():
    page = "<!-- figures -->\n<!-- end -->"
    for backend, lost in [("a", []), ("b", []), ("a", [7])]:
        page = with_figures(page, JobVerdict(Setup(backend, 1, 10), 10, 2, lost, [], [], 0, []))
    assert [line for line in page.splitlines() if "`" in line] == [
        "| `a` | 10 | 2 | 1 | 0 | 0 | FAILED |",
        "| `b` | 10 | 2 | 0 | 0 | 0 | passed |",
    ]
