"""Seeds PyTorch, and keeps the peers from calling home."""

import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
