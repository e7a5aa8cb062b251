"""The caller's arrays as memory that kernels can address, and results as the caller's kind of array."""
