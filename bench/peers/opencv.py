"""OpenCV's image filters."""

from functools import partial

import cv2
import numpy as np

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


def convolutions(row: Workload, x: np.ndarray, w: np.ndarray) -> dict[str, Contender]:
    """`filter2D`, on the rows that it can do."""
    if not row.is_filter or row.batch > 1 or row.rank == 3:
        return {}
    image, kernel = x.reshape(-1, *x.shape[-2:]), np.atleast_2d(w[..., 0, 0]).copy()
    (top, bottom), (left, right) = ((0, 0), *row.pads)[-2:]

    def wrap_and_filter() -> np.ndarray:
        padded = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_WRAP)
        return cv2.filter2D(padded, -1, kernel, anchor=(0, 0))[: image.shape[0], : image.shape[1]]

    if row.mode == "circular":
        run = wrap_and_filter
    else:
        run = partial(cv2.filter2D, image, -1, kernel, anchor=(left, top), borderType=_BORDERS[row.mode])
    return {"opencv": Contender(run, lambda y: y.reshape(x.shape))}
