"""Comparisons with other libraries, and the PyTorch adapter. They need the `peers` dependency group."""
