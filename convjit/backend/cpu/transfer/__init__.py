"""All that touches callers' arrays: stage reads x, pack reads the weights, and finish writes the result."""
