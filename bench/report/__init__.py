"""Saved results as a page and its plots. Needs only Matplotlib, and none of the peers."""

from bench.harness.archive import load

__all__ = ["load"]
