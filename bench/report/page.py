"""docs/performance.md, and the README's summary of it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill

from bench.harness import results, tables
from bench.harness.archive import Device
from bench.harness.results import Figure, Score
from bench.report import jobs, plots

LOSS = 0.95  # a ratio nearer to 1 is within the noise of a race
OVERHEAD_SECONDS = 15e-6  # a quicker call is mostly Python
PICTURE = "performance-headline.png"

_RATIO = "A figure is the fastest peer's time over ours, so above 1 convjit is faster. Means are geometric."
_FIGURES = {  # headings, and the benchmarks whose figures stand under each
    "Waiting": ("test_startup", "test_overhead"),
    "Networks": ("test_networks", "test_steps"),
    "Memory and scale": ("test_memory", "test_dask"),
    "Beside other programs": ("test_sharing",),
    "The host's share of a GPU call": ("test_gpu_host", "test_gpu"),
}
_FOR_DEVELOPERS = re.compile(r"routines compiled|size on disk|kept for the backward pass,|Numba, whole|first launch")
_WAYS = {  # by contender
    "Conv": "Use `Conv(w)`, which packs the weights once.",
    **dict.fromkeys(("fast", "convjit fast"), 'Use `precision="fast"`.'),
}
_PEERS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "opencv": "OpenCV"}
_PEERS |= {"scipy": "SciPy", "numpy": "NumPy"}


def write(devices: Sequence[Device], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    blocks = ["# Performance", _wrap(f"{_RATIO} {_coverage(devices)}")]
    if picture := plots.headline(devices):
        picture.savefig(folder / PICTURE)
        blocks.append(f"![Every race as a dot, and each job's mean]({PICTURE})")
    for device in devices:
        blocks += _device(device, f" ({device.name})" if len(devices) > 1 else "")
    blocks.append(Path(__file__).with_name("method.md").read_text(encoding="utf-8").strip())
    for device in devices:
        versions = ", ".join(f"{name} {version}" for name, version in device.versions.items())
        blocks.append(_wrap(f"Versions on {device.name}: {versions}."))
    path = folder / "performance.md"
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return path


def summary(devices: Sequence[Device]) -> str:
    """The body of the README's Speed section."""
    blocks = []
    for device in devices:
        if chosen := [each for section in jobs.sections(device) for each in section.results if each.job.in_readme]:
            blocks += [_wrap(f"On {device.name}. {_RATIO}"), _table(chosen)]
    more = (
        "The layers, images and random jobs have shapes that were not tuned to. [Performance](docs/performance.md) has "
        "the other jobs, where convjit loses, and the method."
    )
    return "\n\n".join([*blocks, _wrap(more)])


def _coverage(devices: Sequence[Device]) -> str:
    has_gpu = any("gpu" in entry for device in devices for entry in device.entries)
    measured = f"All was measured on {' or '.join(device.name for device in devices)}."
    return measured if has_gpu else f"{measured} **Nothing has been timed on a GPU.**"


def _device(device: Device, suffix: str) -> Iterator[str]:
    sections = jobs.sections(device)
    for section in sections:
        yield from (f"## {section.title}{suffix}", _table(section.results), _wrap(section.note))
    if losses := [line for section in sections for each in section.results if (line := _losses(each))]:
        yield f"## Where convjit loses{suffix}"
        yield f"These jobs have races under {LOSS}."
        yield tables.markdown(["Job", "Lost", "The worst", "What to do"], losses)
    if lines := list(_figures(device)):
        yield f"## Waiting and memory{suffix}"
        yield tables.markdown(["Subject", "Measure", "Value"], lines)


def _table(rows: Sequence[jobs.Result]) -> str:
    lines = []
    for row in rows:
        mean, worst = map(tables.ratio, (row.mean, row.scores[0].ratio))
        lines.append([row.job.title, row.job.against, str(len(row.scores)), f"**{mean}**", worst])
    return tables.markdown(["Job", "Against", "Races", "Mean", "Worst"], lines)


def _losses(result: jobs.Result) -> list[str] | None:
    job, scores = result
    lost = [score for score in scores if score.ratio < LOSS]
    if job.remedy is None or not lost:
        return None
    title, worst = job.title.replace("...", "Network layers,"), lost[:3]
    remedies = dict.fromkeys((job.remedy == jobs.KEEP and _remedy(score)) or job.remedy for score in worst)
    return [title, f"{len(lost)} of {len(scores)}", "<br>".join(map(_loss, worst)), "<br>".join(remedies)]


def _remedy(loss: Score) -> str | None:
    """Another way to make the call, if it did not lose the same race."""
    if loss.ours < OVERHEAD_SECONDS:
        return "Calls this short are mostly Python: use `prepare`."
    seconds = loss.entry["seconds"]
    return next((text for way, text in _WAYS.items() if way in seconds and loss.theirs / seconds[way] >= LOSS), None)


def _loss(score: Score) -> str:
    entry, peer = score.entry, _PEERS.get(score.peer.split("-")[0], score.peer)
    is_a_variant = entry["family"] and not entry["source"] and entry["family"] not in entry["row"]
    row = re.sub(r"^\d+: ", "", entry["row"]) + (f", {entry['family']}" if is_a_variant else "")
    return f"{tables.ratio(score.ratio)} of {peer} on `{row}`"


def _figures(device: Device) -> Iterator[list[str]]:
    """Those whose titles differ only in a closing parenthesis make one range."""
    for heading, files in _FIGURES.items():
        figures = results.figures(entry for entry in device.entries if entry["file"] in files)
        shown = (figure for figure in figures if not _FOR_DEVELOPERS.search(figure.title))
        groups = results.grouped(shown, lambda figure: re.sub(r" \(\w+\)$", "", figure.title))
        for number, (title, group) in enumerate(groups.items()):
            yield [heading if number == 0 else "", title if len(group) > 1 else group[0].title, _range(group)]


def _range(figures: Sequence[Figure]) -> str:
    ends = (tables.number(end(figure.value for figure in figures)) for end in (min, max))
    return f"{' to '.join(dict.fromkeys(ends))} {figures[0].unit}".strip()


def _wrap(text: str) -> str:
    return fill(text, 120, break_long_words=False, break_on_hyphens=False)
