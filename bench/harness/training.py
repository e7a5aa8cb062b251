"""Races of forward plus backward passes, on any device. Ours are checked against PyTorch's gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

import convjit.torch
from bench.harness.race import Clock, Contender, Expected, Outcome, duel
from bench.harness.workloads import Workload, random, standard, to_first, to_oihw
from bench.peers import pytorch

ROWS = standard("dense", "border", "depthwise")

Gradients = Callable[[], Sequence[torch.Tensor]]


def race_layer(row: Workload, device: str, clock: Clock) -> Outcome:
    """The gradients of x and w."""
    (x, w), dy = row.data(), random(row.shapes[2], seed=2)

    def gradients(convolve: Callable, channels_last: bool) -> Gradients:
        arrays = to_first(x), to_oihw(w), to_first(dy)
        *inputs, upstream = (pytorch.tensor(array, channels_last, device=device) for array in arrays)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(convolve(*inputs), inputs, upstream)

    ours = gradients(partial(convjit.conv2d, layout="channels_first", **row.options), True)
    peers = {name: gradients(pytorch.convolution(row), last) for name, last in pytorch.layouts(row).items()}
    return duel_gradients(f"{device} backward", ours, peers, clock, tolerance=1e-3)


def duel_gradients(
    contest: str, ours: Gradients, peers: Mapping[str, Gradients], clock: Clock, tolerance: float
) -> Outcome:
    reference = peers["torch"]()
    norms = [gradient.norm() for gradient in reference]

    def read(gradients: Sequence[torch.Tensor]) -> np.ndarray:
        """End to end, and scaled so that each counts alike."""
        return torch.cat([(part / norm).ravel() for part, norm in zip(gradients, norms, strict=True)]).cpu().numpy()

    rivals = {name: Contender(run, read) for name, run in peers.items()}
    return duel(
        contest, Contender(ours, read), rivals, Expected(..., read(reference)), tolerance=tolerance, clock=clock
    )
