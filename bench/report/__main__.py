"""`python -m bench.report [JSON files]` writes docs/performance.md, its picture and the README's Speed section."""

import argparse
from pathlib import Path

from bench.harness import results, tables
from bench.report import load, page

ROOT = Path(__file__).parents[2]


def replace_speed_section(readme: Path, body: str) -> None:
    before, heading, rest = readme.read_text(encoding="utf-8").partition("\n## Speed\n")
    _, next_heading, after = rest.partition("\n## ")
    readme.write_text(f"{before}{heading}\n{body}\n{next_heading}{after}", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description="Write up saved benchmark results.")
    parser.add_argument("files", nargs="*", type=Path, help="from --benchmark-json (default: bench/results/*.json)")
    parser.add_argument("--out", type=Path, help="a folder to write to instead of docs; the README is left alone")
    parser.add_argument("--all", action="store_true", help="write nothing, and print every race and target")
    arguments = parser.parse_args()
    try:
        devices = load(arguments.files or sorted((ROOT / "bench" / "results").glob("*.json")))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not devices:
        parser.error("there are no results; `pytest bench --benchmark-json bench/results/NAME.json` makes some")
    if arguments.all:
        for device in devices:
            for title, table in tables.sections(device.entries).items():
                print(f"## {title}, on {device.name}\n\n{table}\n")
        raise SystemExit(any(results.misses(device.entries) for device in devices))
    print(page.write(devices, arguments.out or ROOT / "docs"))
    if not arguments.out and not arguments.files:
        replace_speed_section(ROOT / "README.md", page.summary(devices))
        print(ROOT / "README.md")


main()
