"""A row of a shapes file, its data, and its result in float64."""

import csv
import re
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import convjit
from bench.harness.arrays import NUMPY_MODES, padded_indices, random
from bench.harness.race import Expected

SHAPES = Path(__file__).parents[1] / "shapes"


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    batch: int
    size: tuple[int, ...]
    cin: int
    cout: int
    kernel: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: str | int = "SAME"
    mode: str = "zeros"
    dtype: str = "float32"
    gpu_batch: int = 1
    source: str = ""  # the shapes file that it came from

    def __str__(self) -> str:
        return "-".join(filter(None, (self.source, self.family, self.name)))

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def options(self) -> dict[str, Any]:
        window = {"stride": self.stride, "dilation": self.dilation, "padding": self.padding}
        return {**window, "groups": self.groups, "padding_mode": self.mode}

    @property
    def pads(self) -> tuple[tuple[int, int], ...]:
        return convjit.resolve_padding(
            self.size, self.kernel, padding=self.padding, stride=self.stride, dilation=self.dilation
        )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of x, w and the result, with channels last."""
        x, w = (self.batch, *self.size, self.cin), (*self.kernel, self.cin // self.groups, self.cout)
        return x, w, convjit.output_shape(x, w, **self.options)

    @property
    def flop(self) -> int:
        """Of the direct sums, whatever a kernel really does."""
        _, w, y = self.shapes
        return 2 * prod(y) * prod(w[:-1])

    @property
    def nbytes(self) -> int:
        return sum(map(prod, self.shapes)) * np.dtype(self.dtype).itemsize

    @property
    def has_channels(self) -> bool:
        """Whether the two memory layouts differ."""
        return self.cin > 1 or self.cout > 1

    @property
    def is_filter(self) -> bool:
        """Whether one kernel slides over every channel, which image libraries can do too."""
        one_kernel = self.cin == self.cout == self.groups and (self.cin == 1 or self.family == "image")
        return one_kernel and self.stride == self.dilation == 1 and self.shapes[0] == self.shapes[2]

    def limits(self, peak: float, copy: float) -> dict[str, object]:
        """The row's work, with the two rates that bound it."""
        return {"dtype": self.dtype, "flop": self.flop, "bytes": self.nbytes, "flop/s": peak, "bytes/s": copy}

    def stretched(self, factor: float, batch: int | None = None) -> "Workload":
        """With a longer first axis, and perhaps another batch size."""
        return replace(self, size=(round(self.size[0] * factor), *self.size[1:]), batch=batch or self.batch)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        x_shape, w_shape, _ = self.shapes
        w = random(w_shape, self.dtype, seed=1)
        if self.is_filter:
            w[...] = w[..., :1]
        return random(x_shape, self.dtype), w

    def expected(self, x: np.ndarray, w: np.ndarray) -> Expected:
        """A grid of outputs that has every corner and edge in it, so that checking a large row is quick."""
        rng = np.random.default_rng(0)
        inner = round(32 ** (1 / self.rank))
        outputs = [np.unique([0, n - 1, *rng.integers(n, size=inner)]) for n in self.shapes[2][1:-1]]
        images = np.unique([0, self.batch - 1])
        sources = []
        for size, taps, pads, at in zip(self.size, self.kernel, self.pads, outputs, strict=True):
            cells = padded_indices(size, pads, self.mode)
            sources.append(cells[at[:, None] * self.stride + np.arange(taps) * self.dilation].ravel())
        grid = np.ix_(images, *sources)
        windows = x[grid].astype(np.float64)
        for index in grid[1:]:
            windows *= index[..., None] >= 0
        # The gathered windows lie side by side, so each output is one step of a kernel's width.
        values = convjit.Conv(w.astype(np.float64), stride=self.kernel, groups=self.groups, backend="numpy")(windows)
        return Expected(np.ix_(images, *outputs), values)


def read(path: Path) -> list[Workload]:
    """The rows of a CSV file with the columns of shapes/workloads.csv."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, restval=""))
    workloads = []
    for line, row in enumerate(rows, start=2):
        try:
            workloads.append(_parse({str(k).strip().lower(): str(v).strip() for k, v in row.items()}, path.stem))
        except KeyError as error:
            raise ValueError(f"{path} has no column {error}; see {SHAPES / 'workloads.csv'}.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return workloads


def _parse(row: dict[str, str], source: str) -> Workload:
    def sizes(column: str) -> tuple[int, ...]:
        return tuple(map(int, row[column].lower().split("x")))

    def choice(column: str, *choices: str) -> str:
        if row[column].lower() not in choices:
            raise ValueError(f"{column} must be one of {', '.join(choices)}, not {row[column]!r}.")
        return row[column].lower()

    def word(text: str) -> str:  # names end up in test ids, Markdown and plots
        return re.sub(r"\W+", "_", text)

    workload = Workload(
        name=word(row["name"]),
        family=word(row["family"].lower()),
        source=word(source),
        batch=int(row["cpu_batch"]),
        size=sizes("size"),
        kernel=sizes("kernel"),
        padding=int(row["padding"]) if row["padding"].isdigit() else row["padding"],
        mode=choice("mode", *NUMPY_MODES),
        dtype=choice("dtype", "float32", "float64"),
        **{column: int(row[column]) for column in ("gpu_batch", "cin", "cout", "stride", "dilation", "groups")},
    )
    if len(workload.kernel) != workload.rank:
        raise ValueError(f"size {row['size']} and kernel {row['kernel']} must have the same number of axes.")
    if min(workload.batch, workload.gpu_batch, workload.groups) < 1 or workload.flop == 0:
        raise ValueError("batches, channels and groups must be at least 1.")
    return workload


def standard(*families: str) -> list[Workload]:
    """The rows of workloads.csv, or those of some families."""
    return [row for row in read(SHAPES / "workloads.csv") if not families or row.family in families]


def named(*names: str) -> list[Workload]:
    rows = {row.name: row for row in standard()}
    return [rows[name] for name in names]
