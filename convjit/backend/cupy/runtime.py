"""Loading compiled kernels into CuPy, and launching them."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from convjit.arrays import driver
from convjit.arrays.libraries import Stream
from convjit.backend.cupy import compiler
from convjit.backend.gpu.program import Launch, Launcher, Tables
from convjit.counts import round_up

_OPERANDS, _TABLES = struct.Struct("6Q"), struct.Struct("4Q")


def bind(launch: Launch, record: np.ndarray, tables: Tables) -> Launcher:
    """Every kernel takes one structure by value: ten pointers, and then the record."""
    tail = _TABLES.pack(*tables[:4]) + _padded(record)
    structure = np.dtype((np.void, _OPERANDS.size + len(tail)))
    source, variant = sources(launch, record)
    function = load(launch.kernel, source, variant, driver.current_device())
    grid, block, shared_bytes = (launch.blocks,), (launch.threads,), launch.shared_bytes
    pack, as_array = _OPERANDS.pack, np.frombuffer

    def queue(pointers: Sequence[int], stream: Stream) -> None:
        function(grid, block, (as_array(pack(*pointers) + tail, structure),), shared_bytes, stream)

    return queue


def sources(launch: Launch, record: np.ndarray) -> tuple[str, str]:
    """The main file and variant.cuh."""
    size = _OPERANDS.size + _TABLES.size + len(_padded(record))
    constants = {**launch.constants, "Index": record["problem"]["batch"].dtype}
    return compiler.main_source(launch.kernel, size), compiler.variant_header(constants)


@cache
def load(kernel: str, source: str, variant: str, _device: int) -> Callable[..., Any]:
    """The kernel on the current device. Given source, CuPy would flush denormals and choose the target itself."""
    import cupy

    gpu = driver.current_gpu()
    with TemporaryDirectory() as folder:
        path = Path(folder, f"{kernel}.cubin")
        path.write_bytes(compiler.cubin(source, variant, gpu.capability))
        raw_kernel = cupy.RawModule(path=str(path)).get_function(kernel)
    raw_kernel.max_dynamic_shared_size_bytes = gpu.shared_bytes - raw_kernel.shared_size_bytes
    return raw_kernel.kernel


def _padded(record: np.ndarray) -> bytes:
    """C++ pads `Problem`, and the whole, to the alignment of their pointers."""
    numbers, first = record.tobytes(), record["problem"].nbytes
    return b"".join(part.ljust(round_up(len(part), 8), b"\0") for part in (numbers[:first], numbers[first:]))
