"""The contests, and the speed that each should reach as a multiple of its best peer's."""

from collections.abc import Mapping
from typing import NamedTuple


class Contest(NamedTuple):
    title: str
    mean: float | None = None  # geometric, over all rows
    worst: float | None = None
    families: Mapping[str, float] = {}  # geometric means


# The share of each target that the rows of a shapes file are held to. A user's own shapes have no target.
SHARES = {"": 1.0, "workloads": 1.0, "other": 0.9}

_CPU = {"dense": 1.4, "border": 1.8, "depthwise": 1.5, "image": 2.5, "double": 4, "small": 1.5, "rank": 3}

CONTESTS = {
    "conv2d": Contest("`conv2d(x, w)`", 2.0, 0.95, _CPU),
    "Conv": Contest("`Conv(w)(x)`", 2.0, 0.95, _CPU),
    "dask": Contest("Zarr to Zarr, against dask-image", 3.0),
}
