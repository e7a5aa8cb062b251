"""Settings that the peers read when they are imported, and a seed for PyTorch."""

import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
