"""What a benchmark leaves in pytest-benchmark's `extra_info`, and how that adds up to a verdict."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeVar

from bench.harness.race import Outcome
from bench.harness.targets import CONTESTS, SHARES
from bench.harness.workloads import Workload

Entry = Mapping[str, Any]  # one benchmark's `extra_info`
T = TypeVar("T")


class Score(NamedTuple):
    """One row of one contest."""

    contest: str
    entry: Entry
    ours: float  # seconds
    peer: str
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


class Figure(NamedTuple):
    """A measurement that is not a race, and its bound."""

    title: str
    value: float
    unit: str
    most: float | None = None
    least: float | None = None

    @property
    def missed(self) -> bool:
        return (self.most is not None and self.value > self.most) or (
            self.least is not None and self.value < self.least
        )


class Standing(NamedTuple):
    """The rows of one contest, shapes file and family (or "all"), against their targets."""

    contest: str
    source: str
    family: str
    scores: list[Score]
    mean_target: float | None
    worst_target: float | None

    @property
    def mean(self) -> float:
        return geometric_mean(score.ratio for score in self.scores)

    @property
    def worst(self) -> Score:
        return min(self.scores, key=lambda score: score.ratio)

    @property
    def missed(self) -> bool:
        return self.mean < (self.mean_target or 0) or self.worst.ratio < (self.worst_target or 0)


def entry_of(result: Outcome | list[Figure], row: Any, **facts: Any) -> Entry:
    entry = {"row": str(row), "family": "", "source": "", "backend": "cpu"}
    if isinstance(row, Workload):
        entry.update(row=row.name, family=row.family, source=row.source)
    if not isinstance(result, Outcome):
        return entry | facts | {"figures": result}
    seconds = {name: min(samples) for name, samples in result.samples.items()}
    matches = {name: (m.ours, min(m.peers, key=seconds.get)) for name, m in result.matches.items() if m.peers}
    errors = {m.ours: result.errors.get(m.ours, 0) for m in result.matches.values()}
    return entry | facts | {"seconds": seconds, "matches": matches, "errors": errors}


def scores(entries: Iterable[Entry]) -> Iterator[Score]:
    for entry in entries:
        for contest, (ours, peer) in entry.get("matches", {}).items():
            yield Score(contest, entry, entry["seconds"][ours], peer, entry["seconds"][peer])


def figures(entries: Iterable[Entry]) -> list[Figure]:
    return [Figure(*figure) for entry in entries for figure in entry.get("figures", [])]


def share_of_limit(entry: Entry) -> tuple[float, str]:
    """The speed of `Conv(w)(x)` over that of the lower limit, and which that is."""
    limits = entry["limits"]
    floors = {"multiply-add": limits["flop"] / limits["flop/s"], "copy": limits["bytes"] / limits["bytes/s"]}
    bound = max(floors, key=floors.__getitem__)
    return floors[bound] / entry["seconds"]["Conv"], bound


def by_contests(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The races that make one table, by its title."""

    def title(entry: Entry) -> str:
        first, *others = (CONTESTS[name].title for name in entry["matches"])
        source = f" ({entry['source']}.csv)" if entry["source"] else ""
        return " and ".join([first, *(other.split(": ")[-1] for other in others)]) + source

    return grouped((entry for entry in entries if entry.get("matches")), title)


def standings(entries: Iterable[Entry]) -> Iterator[Standing]:
    for (name, source), rows in grouped(scores(entries), lambda s: (s.contest, s.entry["source"])).items():
        contest, share = CONTESTS[name], SHARES.get(source)
        families = grouped(rows, lambda score: score.entry["family"])
        groups = [(family, part, contest.families.get(family)) for family, part in families.items()]
        for family, part, mean in [*groups, ("all", rows, contest.mean)]:
            if family == "all" or mean or len(families) > 1:
                targets = (share * target if share and target else None for target in (mean, contest.worst))
                yield Standing(name, source, family, part, *targets)


def misses(entries: Sequence[Entry]) -> int:
    return sum(row.missed for row in (*standings(entries), *figures(entries)))


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
