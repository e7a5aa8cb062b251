"""Races against other libraries. `pytest bench` runs them, and `python -m bench.report` writes up the results."""

import os

# OpenVINO brings TBB into the process, and Numba would then take it in place of its usual threading layer.
os.environ.setdefault("NUMBA_THREADING_LAYER_PRIORITY", "omp tbb workqueue")
