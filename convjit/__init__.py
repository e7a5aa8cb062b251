"""Fast convolution with every padding, exactly, on CPUs and NVIDIA GPUs."""

from importlib import import_module

from convjit import cache as cache  # which must see the source as it is now
from convjit.api.backward import conv_grad_input, conv_grad_weight, conv_transpose1d, conv_transpose2d, conv_transpose3d
from convjit.api.convolution import conv1d, conv2d, conv3d
from convjit.api.filters import filter1d, filter2d, filter3d, separable_filter
from convjit.api.inspection import backends, explain
from convjit.api.layer import Conv
from convjit.api.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    min_pool1d,
    min_pool2d,
    min_pool3d,
    pad,
)
from convjit.api.prepare import prepare
from convjit.api.shapes import coverage, output_shape, receptive_field, resolve_padding
from convjit.errors import BackendUnavailableError
from convjit.version import __version__ as __version__

__all__ = [
    "BackendUnavailableError",
    "Conv",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "backends",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "coverage",
    "explain",
    "filter1d",
    "filter2d",
    "filter3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "output_shape",
    "pad",
    "prepare",
    "receptive_field",
    "resolve_padding",
    "separable_filter",
]


def __getattr__(name: str) -> object:
    """These wait for their first use, since most programs need none, and `convjit.torch` imports PyTorch."""
    if name in ("ndimage", "signal", "torch"):
        return import_module(f"convjit.{name}")
    raise AttributeError(f"module 'convjit' has no attribute {name!r}")
