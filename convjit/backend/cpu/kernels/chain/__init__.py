"""A `Chain`: layers taken together, a slab of rows at a time, so that what lies between them stays in the cache."""

from convjit.backend.cpu.kernels.chain.job import plan
from convjit.backend.cpu.kernels.chain.search import find_chains

__all__ = ["find_chains", "plan"]
