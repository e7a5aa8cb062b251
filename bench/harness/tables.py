"""Results as Markdown tables, aligned so that they read well in a terminal too."""

from collections.abc import Iterable, Sequence

from bench.harness import results
from bench.harness.results import Entry, Figure
from bench.harness.targets import CONTESTS

MISSED = "**missed**"


def sections(entries: Sequence[Entry]) -> dict[str, str]:
    """Every race and target, by title."""
    found = {title: races(rows) for title, rows in results.by_contests(entries).items()}
    found["speed against the best peer"] = standings(results.standings(entries))
    found["other targets"] = figures(results.figures(entries))
    return {title: table for title, table in found.items() if table}


def races(entries: Sequence[Entry]) -> str:
    """One line a row: for each contest our time, the best peer's, and the ratio, in bold where we lose."""
    header = ["row", "family"]
    for ours, _ in entries[0]["matches"].values():
        header += [ours, "best peer", "ratio"]
    lines = []
    for entry in entries:
        cells = [entry["row"], entry["family"]]
        for score in results.scores([entry]):
            times = f"{score.ratio:.2f}" if score.ratio >= 1 else f"**{score.ratio:.2f}**"
            cells += [duration(score.ours), f"{duration(score.theirs)} {score.peer}", times]
        share = "{:.0%} of {}".format(*results.share_of_limit(entry)) if "limits" in entry else ""
        error = max(entry["errors"].values(), default=0)
        lines.append([*cells, share, entry.get("kernel", ""), f"{error:.0e}" if error else ""])
    return markdown([*header, "share of limit", "kernel", "error"], lines)


def standings(rows: Iterable[results.Standing]) -> str:
    def target(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    header = ["contest", "shapes", "family", "rows", "mean", "target", "worst row", "target", "verdict"]
    lines = [
        [
            *(CONTESTS[row.contest].title, row.source, row.family, str(len(row.scores))),
            *(f"{row.mean:.2f}", target(row.mean_target)),
            *(f"{row.worst.ratio:.2f} {row.worst.entry['row']}", target(row.worst_target)),
            MISSED if row.missed else "met" if row.mean_target or row.worst_target else "",
        ]
        for row in rows
    ]
    return markdown(header, lines)


def figures(rows: Iterable[Figure]) -> str:
    lines = []
    for row in rows:
        bounds = [f"at {side} {at:g}" for side, at in (("most", row.most), ("least", row.least)) if at is not None]
        verdict = MISSED if row.missed else "met" if bounds else ""
        lines.append([row.title, f"{number(row.value)} {row.unit}".strip(), ", ".join(bounds), verdict])
    return markdown(["measure", "value", "target", "verdict"], lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value: float) -> str:
    return f"{value:.{0 if value >= 9.95 else 1 if value >= 1.995 else 2}f}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(seconds * scale)} {unit}"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Columns with nothing in them are left out."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    ruled = [(column[0], "-" * width, *column[1:]) for column, width in zip(columns, widths, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in zip(*ruled, strict=True))
