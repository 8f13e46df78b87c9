"""Results as Markdown, for a terminal and for the manual."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.results import Result
from benchmarks.rounds import Comparison, rounded

_FIGURES = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def section(result: Result) -> str:
    rounds = f"Medians of {result.rounds} paired rounds. {', '.join(result.versions)}."
    table = _markdown(_cells(result.comparisons, in_full=True), aligned=True)
    return "\n".join([f"\n## {result.title}\n", table, "", rounds, *result.notes])


def with_figures(page: str, results: Mapping[str, Result]) -> str:
    """The page, with each `<!-- figures: SUITE ... -->` block written anew.

    The block called `machine` gets the hardware and versions of the suites that the page shows.
    """
    names = [name for block in _FIGURES.findall(page) for name in block[1].split()]
    shown = {name: results[name] for name in names if name in results}
    if trial := [name for name, result in shown.items() if not result.is_full]:
        raise SystemExit(f"{trial[0]} was run with --scale, --only or --cpu: run it again without")

    def fill(block: re.Match[str]) -> str:
        some = [shown[name] for name in block[2].split() if name in shown]
        if block[2] == "machine":
            text = _machine(list(shown.values()))
        elif rows := [row for result in some for row in result.comparisons]:
            notes = [f"\n{note}" for result in some for note in result.notes]
            text = "\n".join([_markdown(_cells(rows, in_full=False), aligned=False), *notes])
        else:
            text = ""
        return f"{block[1]}\n{text or 'Not measured.'}\n\n{block[3]}"

    return _FIGURES.sub(fill, page)


def _machine(results: Sequence[Result]) -> str:
    machines = dict.fromkeys(result.machine for result in results)
    versions = sorted({version for result in results for version in result.versions})
    rounds = " or ".join(map(str, sorted({result.rounds for result in results})))
    return results and f"{'. '.join(machines)}; {rounds} rounds. {', '.join(versions)}."


def _cells(rows: Sequence[Comparison], *, in_full: bool) -> list[list[str]]:
    if not in_full and rows[0].column:
        return _grid(rows)
    lines, before = [["Work", "headrace", "Against", "Ratio (range)"]], None
    for row in rows:
        work = ", ".join(filter(None, [row.scenario, row.column]))
        ours = [work, f"{rounded(median(row.ours))} {row.unit}"]
        lines.append([*(["", ""] if ours == before else ours), *_other_side(row)])
        before = ours
    return lines


def _other_side(row: Comparison) -> list[str]:
    if not row.theirs:
        return ["", ""]
    ratios = row.ratios
    return [
        f"{row.against}: {rounded(median(row.theirs))}",
        f"{_ratio(median(ratios))} ({_ratio(min(ratios))}\N{EN DASH}{_ratio(max(ratios))})",
    ]


def _grid(rows: Sequence[Comparison]) -> list[list[str]]:
    """Columns that are alike up to a comma share a cell."""
    cells: defaultdict[tuple[str, str], defaultdict] = defaultdict(lambda: defaultdict(list))
    columns = list(dict.fromkeys(row.column.partition(",")[0] for row in rows))
    for row in rows:
        ratio = _ratio(median(row.ratios))
        cells[row.scenario, row.against][row.column.partition(",")[0]].append(ratio)
    lines = [[*names, *("/".join(line[c]) for c in columns)] for names, line in cells.items()]
    return [["Interface", "Against", *columns], *lines]


def _ratio(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 5 else 2}f}"


def _markdown(lines: list[list[str]], *, aligned: bool) -> str:
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*lines, strict=True)]
    heading, *body = (f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    return "\n".join([heading, f"|{'|'.join('-' * max(w + 2, 3) for w in widths)}|", *body])
