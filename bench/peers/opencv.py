"""OpenCV's image filters."""

from functools import partial

import cv2
import numpy as np

from bench.harness.arrays import channels_first
from bench.harness.race import Contender
from bench.harness.workloads import Workload
from bench.peers import THREADS

cv2.setNumThreads(THREADS)

_BORDERS = {
    "zeros": cv2.BORDER_CONSTANT,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
    "replicate": cv2.BORDER_REPLICATE,
}


def convolutions(row: Workload, x: np.ndarray, w: np.ndarray, planar: bool = False) -> dict[str, Contender]:
    """`filter2D`, on the rows that it can do. `planar` gives it channels-first memory."""
    if not row.is_filter or row.batch > 1 or row.rank == 3:
        return {}
    image, kernel = x.reshape(-1, *x.shape[-2:]), np.atleast_2d(w[..., 0, 0]).copy()
    (top, bottom), (left, right) = ((0, 0), *row.pads)[-2:]

    def wrap_and_filter(source: np.ndarray) -> np.ndarray:
        padded = cv2.copyMakeBorder(source, top, bottom, left, right, cv2.BORDER_WRAP)
        return cv2.filter2D(padded, -1, kernel, anchor=(0, 0))[: source.shape[0], : source.shape[1]]

    if row.mode == "circular":
        apply = wrap_and_filter
    else:
        apply = partial(cv2.filter2D, ddepth=-1, kernel=kernel, anchor=(left, top), borderType=_BORDERS[row.mode])
    if planar:
        planes = channels_first(image[None])[0]
        return {"opencv": Contender(lambda: [apply(p) for p in planes], lambda y: np.dstack(y).reshape(x.shape))}
    return {"opencv": Contender(partial(apply, image), lambda y: y.reshape(x.shape))}
