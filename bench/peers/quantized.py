"""PyTorch's quantised convolution: uint8 by int8, with weights packed beforehand and the result rounded to uint8."""

import numpy as np
import torch

from bench.harness.arrays import to_first, to_oihw
from bench.harness.race import Contender
from bench.harness.workloads import Workload
from bench.peers import pytorch

_ZERO_POINT = 128
_TOLERANCE = 0.05  # for the result's 8 bits


def convolution(row: Workload, x: np.ndarray, w: np.ndarray, channels_last: bool, largest: float) -> Contender:
    """`largest` bounds the sums that are checked. The result is channels-last, whatever x is."""
    cells, weights = pytorch.tensor(to_first(x), channels_last), pytorch.tensor(to_oihw(w), False)
    pads_itself = all(before == after and (row.mode == "zeros" or not before) for before, after in row.pads)
    padding, pad = [before * pads_itself for before, _ in row.pads], pytorch.padder(row.pads, row.mode)
    window = [row.stride] * 2, padding, [row.dilation] * 2, row.groups
    packed = torch.ops.quantized.conv2d_prepack(torch._make_per_tensor_quantized_tensor(weights, 1, 0), None, *window)
    source, scale = torch._make_per_tensor_quantized_tensor(cells, 1, 0), largest / (_ZERO_POINT - 1)

    def run() -> torch.Tensor:
        if not pads_itself:  # quantised tensors lack most modes, so their bytes are padded
            padded = pad(cells)
            source.set_(padded.untyped_storage(), 0, padded.shape, padded.stride())
        return torch.ops.quantized.conv2d(source, packed, scale, _ZERO_POINT)

    return Contender(run, lambda y: pytorch.read(y.dequantize()), _TOLERANCE)
