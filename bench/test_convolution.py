"""Forward convolution on the CPU, against the best of PyTorch, OpenCV, ONNX Runtime and OpenVINO."""

import re
from functools import partial

import numpy as np

import convjit
from bench.harness.race import Contender, Match, race
from bench.peers import opencv, pytorch, runtimes


def race_row(row):
    x, w = row.data()
    function = getattr(convjit, f"conv{row.rank}d")
    ours = {
        "conv2d": Contender(partial(function, x, w, **row.options)),
        "Conv": Contender(partial(convjit.Conv(w, **row.options), x)),
    }
    eager = pytorch.convolutions(row, x, w) | opencv.convolutions(row, x, w)
    peers = eager | runtimes.convolutions(row, x, w, lambda name: True)
    matches = {"conv2d": Match("conv2d", eager), "Conv": Match("Conv", peers)}
    return race(ours | peers, matches, row.expected(x, w), 1e-12 if row.dtype == "float64" else 1e-5)


def test_default(record, any_row):
    row = any_row
    x, w, _ = (np.empty(shape, row.dtype) for shape in row.shapes)
    kernel = re.search(r"(\S.*): chosen", convjit.explain(x, w, **row.options))[1]
    record(partial(race_row, row), row, kernel=kernel)
