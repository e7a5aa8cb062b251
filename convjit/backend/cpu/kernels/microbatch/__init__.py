"""A `Repeat`: layers that take a batch a few images at a time, so that what lies between them stays in the cache."""

from convjit.backend.cpu.kernels.microbatch.job import plan
from convjit.backend.cpu.kernels.microbatch.search import find_repeats

__all__ = ["find_repeats", "plan"]
