"""Folds: the microkernels that reduce a window along one axis.

- `direct`: every output reads all its taps.
- `sliding`: down the rows, where neighbouring outputs share what they load.
- `parts`: a long filter along a row, whose taps share what they load.
- `scan`: van Herk's suffixes and prefixes, in constant time for each cell.
- `piles` and `totals`: long windows that overlap little, down the rows and along one.
- `square`: both axes of a small window at once. Only this one is compiled for its window's length.
"""
