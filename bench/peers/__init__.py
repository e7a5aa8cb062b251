"""Other libraries' ways to do the same work, each in its fastest form and on as many threads as we use."""

import os
from importlib import import_module
from types import ModuleType
from unittest.mock import patch

import numba

THREADS: int = numba.config.NUMBA_NUM_THREADS


def without_telemetry(name: str) -> ModuleType:
    """ONNX Runtime or OpenVINO. Both send usage data over the network unless they are told not to."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with patch.dict(os.environ, CI="true"):
        return import_module(name)
