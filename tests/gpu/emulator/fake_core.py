"""A stand-in for cuda.core's `StridedMemoryView`, which reads the CUDA array interface."""

from types import SimpleNamespace

import numpy as np

from convjit.arrays import driver


def from_any_interface(exporter, stream):
    interface = exporter.__cuda_array_interface__
    if interface.get("stream") not in (None, stream):
        driver.order(interface["stream"], stream)
    (pointer, readonly), dtype = interface["data"], np.dtype(interface["typestr"])
    strides = interface["strides"] and [step // dtype.itemsize for step in interface["strides"]]
    return SimpleNamespace(shape=interface["shape"], strides=strides, dtype=dtype, ptr=pointer, readonly=readonly)
