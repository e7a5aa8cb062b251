"""`python -m convjit`: list the back ends, and check and time a real-sized convolution on each that works."""

import argparse
import sys
from functools import partial
from timeit import repeat

import numpy as np

import convjit


def main() -> int:
    argparse.ArgumentParser("python -m convjit", description=__doc__).parse_args()
    random = np.random.default_rng(0)
    x, w = random.standard_normal((8, 56, 56, 64), np.float32), random.standard_normal((3, 3, 64, 64), np.float32)
    convolve = partial(convjit.conv2d, padding="SAME", padding_mode="reflect")
    expected = convolve(x.astype(np.float64), w, backend="numpy")
    print(f"conv2d of x {x.shape} and w {w.shape}, SAME reflect padding, float32; GPU times include both copies")
    wrong = False
    for name, (available, detail) in convjit.backends().items():
        print(f"\n{name}: {detail if available else f'unavailable. {detail}'}", flush=True)
        if available:
            call = partial(convolve, x, w, backend=name)
            error = np.linalg.norm(call() - expected) / np.linalg.norm(expected)
            seconds = min(repeat(call, number=1, repeat=3 if name == "numpy" else 30))
            right = error < 2e-6
            wrong |= not right
            speed = f"{seconds * 1e3:.2f} ms, {2 * expected.size * w[..., 0].size / seconds / 1e9:,.0f} GFLOP/s"
            print(f"  {'matches' if right else 'DIFFERS FROM'} the float64 reference (error {error:.0e}); {speed}")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
