"""A few of the benchmark's GPU races, without pytest-benchmark. The JSON is saved after each, for `bench.report`."""

import json
import os
import platform
import sys
import traceback
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import convjit
from bench.harness import archive, results, tables
from bench.harness.entrants import calls, kernel_name
from bench.harness.race import Contender, Match, race
from bench.harness.workloads import named
from convjit.arrays import driver

# Those that say most come first, since time may run out. None is the row's own type, at the default precision.
RACES = [
    *(("resnet_56", None), ("resnet_28", "float16"), ("mobilenet", None), ("gray_7", None), ("resnet_28", "fast")),
    *(("resnet_14", None), ("tiny_5x5", None), ("resnet_56", "float16"), ("downsample", None), ("pointwise", None)),
    *(("resnet_7", "bfloat16"), ("resnet_stem", None), ("style_res", None), ("resnet_28", "highest")),
    *(("convnext", None), ("science_3x3", None), ("wavenet", None), ("unet3d", None)),
]


def on_the_card(record, row, variant):
    from bench.gpu import rows, timing

    with timing.cudnn():
        rows.race_variant(record, row, variant) if variant else rows.race_default(record, row, rows.FASTEST)


def on_the_emulator(record, row, _variant):
    """It shows that the steps around a race work. Its times mean nothing."""
    x, w = row.data()
    ours, peers = calls(row, x, w, backend="cupy"), {"numpy": Contender(partial(convjit.Conv(w, **row.options), x))}
    matches = {f"cupy {call}": Match(call, peers) for call in ours}
    measure = partial(race, ours | peers, matches, row.expected(x, w))
    record(measure, row, backend="cupy", kernel=kernel_name(row, x, w, backend="cupy"))


def main(races, run_race):
    machine = archive.describe_machine({"cpu": {}, "machine": platform.machine(), "system": platform.system()})
    saved = {"machine_info": machine | {"forced": None}, "datetime": datetime.now(UTC).isoformat(), "benchmarks": []}
    entries, failures = [], 0

    def record(name, measure, row, **facts):
        entries.append(results.entry_of(measure(), row, gpu=driver.current_gpu().name, **facts))
        saved["benchmarks"].append({"fullname": f"bench/gpu/test_gpu.py::{name}", "extra_info": entries[-1]})
        Path(os.environ["FIRST_CARD_OUT"], "race.json").write_text(json.dumps(saved, indent=1))

    try:
        for name, variant in races:
            (row,) = named(name)
            # As the benchmark names it, so that a full run later takes its place in the report.
            test = f"test_variant[{variant}-{row}]" if variant else f"test_cudnn[{row}-cupy]"
            try:
                run_race(partial(record, test), row, variant)
                print(test, "PASSED")
            except Exception:
                failures += 1
                print(test, "FAILED", traceback.format_exc())
    finally:
        for title, contest in results.by_contests(entries).items():
            print(f"\n{title}\n{tables.races(contest)}")
    return failures


if __name__ == "__main__":
    if "--emulated" not in sys.argv:
        sys.exit(main(RACES, on_the_card))
    from tests.gpu.emulator import emulated_gpu

    with emulated_gpu():
        sys.exit(main([("tiny_5x5", None)], on_the_emulator))
