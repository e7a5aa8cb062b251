"""Every race here runs against autotuned cuDNN, and is recorded under the GPU's name."""

from functools import partial

import pytest
import torch

from bench.gpu import timing


@pytest.fixture
def record(record):
    if not torch.cuda.is_available():
        pytest.fail("the GPU races need a build of PyTorch with CUDA")
    with timing.cudnn():
        yield partial(record, gpu=torch.cuda.get_device_name())
    torch.cuda.empty_cache()
