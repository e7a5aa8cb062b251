"""PyTorch: oneDNN on the CPU, cuDNN on the GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from bench.harness.arrays import to_first, to_last, to_oihw
from bench.harness.race import Contender
from bench.harness.workloads import Workload
from bench.peers import THREADS

torch.set_num_threads(THREADS)

Pads = tuple[tuple[int, int], ...]


def convolutions(row: Workload, x: np.ndarray, w: np.ndarray, **placement: object) -> dict[str, Contender]:
    """In both memory layouts, where they differ. `placement` is a device and a type."""
    contenders = {}
    for name, channels_last in layouts(row).items():
        operands = (tensor(array, channels_last, **placement) for array in (to_first(x), to_oihw(w)))
        contenders[name] = Contender(partial(convolution(row), *operands), partial(read, rank=row.rank))
    return contenders


def layouts(row: Workload) -> dict[str, bool]:
    return {"torch": False, "torch-nhwc": True} if row.has_channels else {"torch": False}


def convolution(row: Workload) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The row's convolution, after a pad call unless PyTorch's own padding will do."""
    pads = ((0, 0), *row.pads) if row.rank == 1 else row.pads
    convolve = functional.conv3d if row.rank == 3 else functional.conv2d
    stride, dilation, groups = row.stride, row.dilation, row.groups
    if all(before == after and (row.mode == "zeros" or not before) for before, after in pads):
        padding = tuple(before for before, _ in pads)
        return lambda x, w: convolve(x, w, None, stride, padding, dilation, groups)
    pad = padder(pads, row.mode)
    return lambda x, w: convolve(pad(x), w, None, stride, 0, dilation, groups)


def padder(pads: Pads, mode: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if mode == "symmetric":
        return partial(_pad_symmetric, pads=pads)
    flat = tuple(cells for pair in reversed(pads) for cells in pair)
    mode = "constant" if mode == "zeros" else mode
    return lambda x: functional.pad(x, flat, mode)


def _pad_symmetric(x: torch.Tensor, pads: Pads) -> torch.Tensor:
    """PyTorch has no such mode, so make one copy and then correct its border."""
    x = padder(pads, "zeros")(x)
    for axis, (before, after) in enumerate(pads, start=2):
        end = x.shape[axis] - after
        x.narrow(axis, 0, before).copy_(x.narrow(axis, before, before).flip(axis))
        x.narrow(axis, end, after).copy_(x.narrow(axis, end - after, after).flip(axis))
    return x


def tensor(array: np.ndarray, channels_last: bool, **placement: object) -> torch.Tensor:
    """A copy of a channels-first array. A signal becomes an image of one row, since only those can be channels-last."""
    source = torch.from_numpy(array[:, :, None] if array.ndim == 3 else array)
    innermost = torch.channels_last if source.ndim == 4 else torch.channels_last_3d
    return source.to(**placement, copy=True, memory_format=innermost if channels_last else torch.contiguous_format)


def read(y: torch.Tensor, rank: int = 2) -> np.ndarray:
    y = y.detach().cpu()
    y = y.float() if y.dtype == torch.bfloat16 else y
    return to_last(y[:, :, 0] if rank == 1 else y)
