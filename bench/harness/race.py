"""The timing method: check every contender, then let them take turns, and keep each one's best."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench.harness.fairness import wait_for_the_cores

ROUNDS = 4
WARM_UP, TURN = 0.004, 0.01  # seconds
ENOUGH = 1  # seconds; after two turns or more that add up to this, a contender gets no other
FAR_BEHIND = 1.4  # times the best peer's time
HOPELESS, SLOW = 8, 0.25  # a peer whose first call takes that many times the best's, and seconds, gets no second

Samples = dict[str, list[float]]  # by contender, the median seconds of a call in each of its turns
Run = Callable[[], Any]
Clock = Callable[[Run], list[float]]  # takes one turn, and gives the seconds of each call


class Contender(NamedTuple):
    run: Run
    # What `run` returns, in the layout of the expected values. None for a yardstick, which does other work.
    read: Callable[[Any], np.ndarray] | None = np.asarray
    tolerance: float | None = None  # relative L2 error, where the race's is not the right one


class Expected(NamedTuple):
    """What `result[index]` should be."""

    index: Any
    values: np.ndarray


class Match(NamedTuple):
    """One of our contenders, and the peers of which the fastest counts."""

    ours: str
    peers: Iterable[str]


class Outcome(NamedTuple):
    samples: Samples
    matches: Mapping[str, Match]  # by contest, which is a key of `targets.CONTESTS`
    errors: Mapping[str, float] = {}  # relative L2, by contender


def wall_clock(run: Run) -> list[float]:
    wait_for_the_cores()
    warm_up = _repeat(run, WARM_UP)
    # Waking the threads is lost in a long call, so that one counts.
    return warm_up if warm_up[0] > 3 * TURN else _repeat(run, TURN)


def race(
    contenders: Mapping[str, Contender],
    matches: Mapping[str, Match],
    expected: Expected,
    tolerance: float = 1e-5,
    clock: Clock = wall_clock,
) -> Outcome:
    """A wrong result of ours is an error. A peer that fails is left out, with a warning."""
    ours = {match.ours for match in matches.values()}
    errors, first_calls = {}, {}
    for name, contender in contenders.items():
        try:
            start = time.perf_counter()
            result = contender.run()
            seconds = time.perf_counter() - start
            errors[name] = _check(name, contender, result, expected, contender.tolerance or tolerance)
            first_calls[name] = [seconds]
            del result
        except (AssertionError, RuntimeError) as error:
            if name in ours:
                raise
            warnings.warn(f"{name} is left out: {error}", stacklevel=2)
    matches = {contest: Match(m.ours, [p for p in m.peers if p in errors]) for contest, m in matches.items()}

    def still_in(samples: Samples, behind: float, quick: float) -> set[str]:
        """Ours, the peers within `behind` times the best of a match, and any whose call takes under `quick` seconds."""
        running = ours | {name for name in samples if min(samples[name]) < quick}
        for _, peers in matches.values():
            best = min((min(samples[peer]) for peer in peers), default=0)
            running |= {peer for peer in peers if min(samples[peer]) <= behind * best}
        return running

    # On a GPU a first call says nothing of the next: it tunes, or returns before its work is done.
    on_cpu = clock is wall_clock
    running = still_in(first_calls, HOPELESS, SLOW) if on_cpu else set(errors)
    samples = {name: first if on_cpu and first[0] >= SLOW else [] for name, first in first_calls.items()}
    for done in range(1, ROUNDS + 1):
        for name, turns in samples.items():
            if name in running and (len(turns) < 2 or len(turns) * min(turns) < ENOUGH):
                turns.append(median(clock(contenders[name].run)))
        # Halfway, the others get a second turn, in case something disturbed their first.
        running = still_in(samples, FAR_BEHIND, SLOW / 4 if done == ROUNDS // 2 else 0)
    return Outcome(samples, matches, errors)


def duel(contest: str, ours: Contender, peers: Mapping[str, Contender], expected: Expected, **method: Any) -> Outcome:
    """A race with a single contest."""
    return race({"convjit": ours, **peers}, {contest: Match("convjit", peers)}, expected, **method)


def _check(name: str, contender: Contender, result: Any, expected: Expected, tolerance: float) -> float:
    if contender.read is None:
        return 0
    values = contender.read(result)[expected.index].astype(np.float64)
    assert values.shape == expected.values.shape, f"{name} gives shape {values.shape}, not {expected.values.shape}"
    error = float(np.linalg.norm(values - expected.values) / np.linalg.norm(expected.values))
    assert error <= tolerance, f"{name} is off by {error:.1e}, against float64"
    return error


def _repeat(run: Run, seconds: float) -> list[float]:
    samples: list[float] = []
    now = time.perf_counter
    stop = now() + seconds
    while (start := now()) < stop or not samples:
        run()
        samples.append(now() - start)
    return samples
