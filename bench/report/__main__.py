"""`python -m bench.report [JSON files]` writes docs/performance.md and its plots."""

import argparse
from pathlib import Path

from bench.report import load, page

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description="Write up saved benchmark results.")
    parser.add_argument("files", nargs="*", type=Path, help="from --benchmark-json (default: bench/results/*.json)")
    parser.add_argument("--out", type=Path, default=ROOT / "docs", help="the folder to write to (default: docs)")
    arguments = parser.parse_args()
    try:
        devices = load(arguments.files or sorted((ROOT / "bench" / "results").glob("*.json")))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not devices:
        parser.error("there are no results; `pytest bench --benchmark-json bench/results/NAME.json` makes some")
    print(page.write(devices, arguments.out))


main()
