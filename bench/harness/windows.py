"""A pool or a filter, its data, and a sample of its result in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import numpy as np

import convjit
from bench.harness.arrays import blur, padded_indices, random
from bench.harness.race import Expected

POOLS = {"max_pool": np.max, "min_pool": np.min, "avg_pool": np.mean}


@dataclass(frozen=True)
class Windows:
    operation: str  # one of POOLS, "separable", "sobel" or "filter"
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    dtype: str = "float32"
    batch: int = 1
    channels: int = 1
    stride: int = 1
    dilation: int = 1
    mode: str | None = "reflect"  # None for no padding. As in PyTorch, a maximum or minimum ignores "zeros".
    layout: str = "channels_last"

    def __str__(self) -> str:
        parts = [self.operation, "x".join(map(str, self.kernel)), "on", "x".join(map(str, self.shape)), self.dtype]
        parts += [f"{name} {value}" for name in ("stride", "dilation") if (value := getattr(self, name)) > 1]
        return " ".join([*parts, self.mode or "valid", *[self.layout] * (self.channels > 1)])

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def shape(self) -> tuple[int, ...]:
        last = self.layout == "channels_last"
        return (self.batch, *self.size, self.channels) if last else (self.batch, self.channels, *self.size)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.rank + 2))[1:-1] if self.layout == "channels_last" else tuple(range(2, self.rank + 2))

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * self.dilation + 1 for taps in self.kernel]

    @property
    def pads(self) -> list[tuple[int, int]]:
        return [(span // 2, (span - 1) // 2) if self.mode else (0, 0) for span in self.spans]

    @property
    def outputs(self) -> list[int]:
        along = zip(self.size, self.pads, self.spans, strict=True)
        return [(size + sum(pads) - span) // self.stride + 1 for size, pads, span in along]

    @property
    def is_global(self) -> bool:
        return self.kernel == self.size and not self.mode

    @property
    def terms(self) -> int:
        """How many cells all the windows hold."""
        return self.batch * self.channels * prod(self.outputs) * prod(self.kernel)

    @property
    def result_dtype(self) -> str:
        if np.dtype(self.dtype).kind == "f":
            return self.dtype
        return {"avg_pool": "float32", "sobel": "int16"}.get(self.operation, self.dtype)

    @property
    def factors(self) -> list[np.ndarray]:
        """Of a separable filter: Sobel's, or Gaussians."""
        dtype = "float64" if self.dtype == "float64" else "float32"
        if self.operation == "sobel":
            return [np.array(taps, dtype) for taps in (*[[1, 2, 1]] * (self.rank - 1), [-1, 0, 1])]
        bells = [np.exp(-(np.linspace(-2.5, 2.5, taps) ** 2) / 2) for taps in self.kernel]
        return [(bell / bell.sum()).astype(dtype) for bell in bells]

    @property
    def weights(self) -> np.ndarray:
        if self.operation != "filter":
            return reduce(np.multiply.outer, self.factors)
        return blur(*self.kernel, dtype=self.factors[0].dtype)

    @property
    def tolerance(self) -> float:
        return 1e-4 if np.dtype(self.result_dtype).kind == "f" else 1e-2

    def data(self) -> np.ndarray:
        """Floats lie around one and whole numbers above zero, so that no long mean or minimum vanishes."""
        x = random(self.shape, self.dtype)
        return np.add(x, 1, out=x) if x.dtype.kind == "f" else np.maximum(x, 1, out=x)

    def ours(self, x: np.ndarray) -> Callable[[], np.ndarray]:
        options = {"stride": self.stride, "dilation": self.dilation, "padding": "SAME_LOWER" if self.mode else "VALID"}
        if self.stride > 1:  # a name would pad by less
            options["padding"] = self.pads
        if self.mode and (self.mode != "zeros" or self.operation not in ("max_pool", "min_pool")):
            options["padding_mode"] = self.mode
        if self.operation in POOLS:
            pool = getattr(convjit, f"{self.operation}{self.rank}d")
            return partial(pool, x, self.kernel, layout=self.layout, **options)
        options |= {"axes": self.axes, "dtype": self.result_dtype}
        if self.operation == "filter":
            return partial(getattr(convjit, f"filter{self.rank}d"), x, self.weights, **options)
        return partial(convjit.separable_filter, x, self.factors, **options)

    def expected(self, x: np.ndarray) -> Expected:
        """The first, the last and a middle output along each axis, in one image."""
        chosen = [np.unique([0, outputs // 2, outputs - 1]) for outputs in self.outputs]
        image = np.moveaxis(x[-1], 0, -1) if self.layout == "channels_first" else x[-1]
        axes = zip(self.size, self.pads, strict=True)
        cells = [padded_indices(size, pads, self.mode or "zeros") for size, pads in axes]
        values, spatial = np.empty((*map(len, chosen), self.channels)), tuple(range(self.rank))
        weights = None if self.operation in POOLS else self.weights[..., None]
        for at in np.ndindex(values.shape[:-1]):
            starts = [outputs[number] * self.stride for outputs, number in zip(chosen, at, strict=True)]
            along = zip(cells, starts, self.spans, strict=True)
            grid = np.ix_(*(line[start : start + span : self.dilation] for line, start, span in along))
            window = image[grid].astype(np.float64)
            for index in grid:
                padding = {"max_pool": -np.inf, "min_pool": np.inf}.get(self.operation, 0)
                np.copyto(window, padding, where=index[..., None] < 0)
            values[at] = POOLS[self.operation](window, spatial) if weights is None else (window * weights).sum(spatial)
        if self.layout == "channels_first":
            return Expected(np.ix_([-1], range(self.channels), *chosen), np.moveaxis(values, -1, 0)[None])
        return Expected(np.ix_([-1], *chosen, range(self.channels)), values[None])
