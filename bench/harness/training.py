"""Races of forward plus backward passes, on any device. Ours are checked against PyTorch's gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

import convjit.torch
from bench.harness.arrays import random, to_first, to_oihw
from bench.harness.race import Clock, Contender, Expected, Match, Outcome, race
from bench.harness.workloads import Workload, standard
from bench.peers import pytorch

FAMILIES = "dense", "border", "depthwise"
ROWS = standard(*FAMILIES)

Gradients = Callable[[], Sequence[torch.Tensor]]


def race_layer(row: Workload, device: str, clock: Clock, both_layouts: bool = False) -> Outcome:
    """The gradients of x and w. Channels last races PyTorch's better layout, and channels first races the same."""
    (x, w), dy = row.data(), random(row.shapes[2], seed=2)

    def gradients(convolve: Callable, channels_last: bool) -> Gradients:
        arrays = to_first(x), to_oihw(w), to_first(dy)
        *inputs, upstream = (pytorch.tensor(array, channels_last, device=device) for array in arrays)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(convolve(*inputs), inputs, upstream)

    convolve = partial(convjit.conv2d, layout="channels_first", **row.options)
    peers = {name: gradients(pytorch.convolution(row), last) for name, last in pytorch.layouts(row).items()}
    ours, matches = {"convjit": gradients(convolve, True)}, {f"{device} backward": Match("convjit", peers)}
    if both_layouts:
        ours["convjit-nchw"] = gradients(convolve, False)
        matches["channels-first backward"] = Match("convjit-nchw", ["torch"])
    return _race_gradients(ours | peers, matches, clock, tolerance=1e-3)


def duel_gradients(
    contest: str, ours: Gradients, peers: Mapping[str, Gradients], clock: Clock, tolerance: float
) -> Outcome:
    return _race_gradients({"convjit": ours, **peers}, {contest: Match("convjit", peers)}, clock, tolerance)


def _race_gradients(
    runs: Mapping[str, Gradients], matches: Mapping[str, Match], clock: Clock, tolerance: float
) -> Outcome:
    reference = runs["torch"]()
    norms = [gradient.norm() for gradient in reference]

    def read(gradients: Sequence[torch.Tensor]) -> np.ndarray:
        """End to end, and scaled so that each counts alike."""
        return torch.cat([(part / norm).ravel() for part, norm in zip(gradients, norms, strict=True)]).cpu().numpy()

    contenders = {name: Contender(run, read) for name, run in runs.items()}
    return race(contenders, matches, Expected(..., read(reference)), tolerance, clock)
