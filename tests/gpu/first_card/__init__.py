"""The checks and a short race for a GPU that convjit has not met: `python -m tests.gpu.first_card`."""
