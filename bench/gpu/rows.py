"""The race of one row on the GPU, with the data on the device."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

import convjit
from bench.gpu import timing
from bench.harness.entrants import TOLERANCES, calls, kernel_name
from bench.harness.race import Match, race
from bench.peers import pytorch

AVAILABLE = convjit.backends()
FASTEST = "cupy" if AVAILABLE["cupy"] else "numba-cuda"  # what a tensor on the GPU gets
VARIANTS = {  # the precision, and the type if not the row's
    "highest": ("highest", None),
    "fast": ("fast", None),
    "float16": ("high", "float16"),
    "bfloat16": ("high", "bfloat16"),
}
# cuDNN's Winograd and FFT algorithms are less exact than direct sums, and still count.
GPU_TOLERANCES = TOLERANCES | {"float32": 1e-4}


def enlarged(row):
    return replace(row, batch=row.gpu_batch)


def upload(array, backend, dtype=None):
    """A CuPy array for "cupy". PyTorch holds the rest, since it has every type and is here anyway."""
    if backend == "cupy" and dtype is None:
        return import_module("cupy").asarray(array)
    return torch.from_numpy(array).to(timing.DEVICE, dtype and getattr(torch, dtype))


def download(array):
    return array.cpu().double().numpy() if isinstance(array, torch.Tensor) else array.get()


def race_default(record, row, backend):
    _race(record, enlarged(row), backend, backend)


def race_variant(record, row, variant):
    _race(record, enlarged(row), "cupy", f"cupy {variant}", *VARIANTS[variant])


def _race(record, row, backend, contest, precision="high", dtype=None):
    x, w = row.data()
    operands, options = [upload(a, backend, dtype) for a in (x, w)], {"backend": backend, "precision": precision}
    ours = calls(row, *operands, download, **options)
    peers = pytorch.convolutions(row, x, w, device=timing.DEVICE, dtype=getattr(torch, dtype or row.dtype))
    if AVAILABLE["cupy"] and dtype is None and row.is_filter:
        peers |= import_module("bench.peers.cupy_filters").convolutions(row, x, w)
    matches = {f"{contest} {call}": Match(call, peers) for call in ours}
    tolerance = GPU_TOLERANCES.get(precision) or GPU_TOLERANCES[dtype or row.dtype]
    clock = timing.waiting_clock if row.family == "small" else timing.device_clock
    facts = {"backend": backend, "kernel": kernel_name(row, *operands, **options)}
    if contest == backend:
        facts["limits"] = timing.limits(row)
    with timing.cudnn(tf32=precision == "fast"):
        record(partial(race, ours | peers, matches, row.expected(x, w), tolerance, clock), row, **facts)
