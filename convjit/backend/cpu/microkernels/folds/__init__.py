"""Folds: the microkernels that reduce a window along one axis. Its length is data, so no new window compiles anything.

direct   every output reads all its taps
sliding  a register tile of weighted sums, in which neighbouring outputs share what they load
parts    the same along a row
piles    a long window down the rows, a few rows at a time
scan     van Herk's suffixes and prefixes, in constant time for each cell
totals   one number from each long run of adjacent cells
"""
