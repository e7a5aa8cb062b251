"""The jobs that the report names, in users' words, and the races that stand for each."""

from collections.abc import Collection, Iterable
from statistics import geometric_mean
from typing import NamedTuple

from bench.harness import results
from bench.harness.archive import Device
from bench.harness.results import Score
from bench.harness.targets import CONTESTS


class Job(NamedTuple):
    title: str
    against: str
    contests: Collection[str]
    remedy: str | None  # for its losses. None where another job has the same races, or it is an option's price.
    source: str | None = None  # a shapes file
    families: Collection[str] | None = None
    in_readme: bool = False

    @property
    def rival(self) -> str:
        """For a label, where a list of peers would be too long."""
        return "" if "," in self.against else self.against

    def has(self, score: Score) -> bool:
        in_family = self.families is None or score.entry["family"] in self.families
        return score.contest in self.contests and self.source in (None, score.entry["source"]) and in_family


class Result(NamedTuple):
    job: Job
    scores: list[Score]  # the worst first

    @property
    def mean(self) -> float:
        return geometric_mean(score.ratio for score in self.scores)


class Section(NamedTuple):
    title: str
    note: str
    results: list[Result]


_ENGINES = "PyTorch, ONNX Runtime, OpenVINO"
_QUANTISED = "PyTorch's quantised convolution"
_FREEZE = "For inference, use `freeze`."
_TRAIN = "Leave such layers as PyTorch's."
KEEP = "Race your own case, and keep the peer if it wins."
_STAR = "Expect that cost: taps on different planes share no loads."
_NETWORK_FAMILIES = "dense", "border", "depthwise"


def _unseen(title: str, families: Collection[str], remedy: str | None = KEEP, against: str = _ENGINES) -> Job:
    return Job(title, against, ["cpu Conv"], remedy, "unseen", families)


def _narrow(title: str, kind: str, call: str, against: str = "PyTorch", remedy: str | None = KEEP) -> Job:
    return Job(title, against, [f"{kind} channels_{end} {call}" for end in ("last", "first")], remedy, "unseen")


_LAYERS = _unseen("Network layers, `Conv(w)(x)`", _NETWORK_FAMILIES, None)

_WHOLE_JOBS = [
    Job("Networks, `freeze`", "PyTorch", ["freeze torch"], None, in_readme=True),
    Job("Networks, `freeze`", _ENGINES, ["freeze engines"], KEEP, in_readme=True),
    Job("Networks, `convert`", "PyTorch", ["convert torch"], _FREEZE),
    Job("Networks in bfloat16, `freeze`", "PyTorch", ["freeze bfloat16"], KEEP),
    Job("Networks in bfloat16, `convert`", "PyTorch", ["convert bfloat16"], _FREEZE),
    Job("Networks' training steps, `convert`", "PyTorch", ["cpu step"], _TRAIN),
    Job("`ndimage` filters", "SciPy", ["ndimage"], KEEP, in_readme=True),
    Job("`signal` convolutions and resampling", "SciPy", ["signal"], KEEP, in_readme=True),
    Job("`ndimage` and `signal` on tiny arrays", "SciPy", ["scipy small"], KEEP),
    Job("Filters that skip missing cells", "astropy's `convolve`", ["holes convolve"], KEEP),
    Job("Filters that skip missing cells", "astropy's `convolve_fft`", ["holes convolve_fft"], KEEP),
    Job("Time loops, `prepare`", "Numba loops written by hand", ["time loop"], KEEP, in_readme=True),
    Job("Filtering a Zarr array with Dask", "dask-image", ["dask"], KEEP),
]
_UNSEEN_JOBS = [
    _LAYERS._replace(in_readme=True),
    _unseen("... dense ones", ["dense"]),
    _unseen("... with reflected, repeated or circular borders", ["border"]),
    _unseen("... depthwise and grouped ones", ["depthwise"]),
    _LAYERS._replace(title='Network layers, `precision="fast"`', contests=["cpu fast Conv"]),
    _LAYERS._replace(title='Network layers, `precision="highest"`', contests=["cpu highest Conv"]),
    Job(
        "Network layers, `conv2d(x, w)`",
        "PyTorch",
        ["cpu conv2d"],
        KEEP,
        "unseen",
        _NETWORK_FAMILIES,
    ),
    Job("Network layers, forward and backward", "PyTorch", ["cpu backward"], _TRAIN, "unseen"),
    Job(
        "Network layers, forward and backward, channels first", "PyTorch", ["channels-first backward"], _TRAIN, "unseen"
    ),
    _narrow("Dense and border layers in bfloat16, either layout", "bfloat16", "Conv"),
    _narrow('... with `precision="fast"`', "bfloat16", "fast", remedy=None),
    _narrow("The same in 8 bits, with exact int32 results", "8-bit", "Conv", _QUANTISED),
    _narrow("... with an int32 bias, so int64 results", "8-bit", "bias", _QUANTISED, None),
    _unseen("One kernel over an image", ["image"], against=f"OpenCV, {_ENGINES}")._replace(in_readme=True),
    _unseen("Signals and volumes", ["rank"], against=f"OpenCV, {_ENGINES}"),
    _unseen("Layers in float64", ["double"], against="PyTorch"),
    _unseen("Tiny layers", ["small"], against=f"OpenCV, {_ENGINES}"),
    Job("Random layers, pools and filters", "PyTorch, OpenCV, SciPy, NumPy", ["sweep"], KEEP, in_readme=True),
]
_OTHER_JOBS = [
    Job("Layers and filters, channels first", f"OpenCV, {_ENGINES}", ["channels-first Conv"], "Try channels last."),
    Job("Layers and filters, without AVX-512", "OpenCV, PyTorch, OpenVINO", ["avx2 Conv"], KEEP),
    Job("A 3-D star of 25 taps, `prepare`", "our own 5x5 kernel", ["zero taps"], _STAR),
    Job("A tiny PyTorch layer", "PyTorch", ["small layer"], _FREEZE),
    Job("A layer, forward and backward", "PyTorch", ["cpu backward"], _TRAIN, "workloads"),
    Job("A layer, forward and backward, channels first", "PyTorch", ["channels-first backward"], _TRAIN, "workloads"),
    Job("A pool or `pad`, forward and backward", "PyTorch", ["pool backward"], _TRAIN),
    Job("Transposed convolutions", "PyTorch", ["transpose", "odd transpose"], KEEP),
    Job("Large kernels and long filters", "the FFTs of OpenCV and SciPy", ["large kernel"], KEEP),
    Job("Filters of 8- and 16-bit images", "OpenCV", ["integer filter"], KEEP),
    Job("Blurs and edge filters", "OpenCV", ["separable opencv"], KEEP),
    Job("Sliding means, maxima and blurs of any size", "OpenCV, SciPy, PyTorch, NumPy", ["windows"], KEEP),
    Job("Networks' pools, and `pad`", "PyTorch, NumPy", ["pool", "pad"], KEEP),
]
_SECTIONS = {
    "Whole jobs": (
        "The [ten networks](../bench/networks/__init__.py) run at batches of 1 and 8, and train at 8. SciPy's "
        "functions run on about a million cells of float32, float64 and uint16, and SciPy uses one thread. The time "
        "loops are heat steps in 2-D and 3-D, inside `@njit`.",
        _WHOLE_JOBS,
    ),
    "Single calls, on shapes that were not tuned to": (
        "The shapes are in [unseen.csv](../bench/shapes/unseen.csv), run as `Conv(w)(x)` unless a row says otherwise. "
        "The last row is drawn at random, odd strides and channel counts included.",
        _UNSEEN_JOBS,
    ),
    "Other calls": ("These shapes, like the whole jobs, were in view while the kernels were tuned.", _OTHER_JOBS),
}


def sections(device: Device) -> list[Section]:
    """Those that were measured on the device."""
    scores = sorted(results.scores(device.entries), key=lambda score: score.ratio)
    on_gpu = {score.contest for score in scores if "gpu" in score.entry}
    gpu_jobs = [Job(contest.title, "", [name], KEEP) for name, contest in CONTESTS.items() if name in on_gpu]
    listed = _SECTIONS | {"On the GPU": ("The peers are cuDNN and cupyx, unless a row names another.", gpu_jobs)}
    found = (Section(title, note, _results(jobs, scores)) for title, (note, jobs) in listed.items())
    return [section for section in found if section.results]


def _results(jobs: Iterable[Job], scores: list[Score]) -> list[Result]:
    return [Result(job, own) for job in jobs if (own := list(filter(job.has, scores)))]
