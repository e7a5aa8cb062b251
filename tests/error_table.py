"""Prints the table of measured errors in docs/precision.md: `python -m tests.error_table [BACKEND]`."""

import sys

from tests.checks import measured_error
from tests.targets import Target

ROWS = {
    "3x3, 64 channels, 56x56": ((56, 56), (3, 3), 1, 64, 64),
    "3x3, 512 channels, 28x28": ((28, 28), (3, 3), 1, 512, 512),
    "7x7, 64 channels, 56x56": ((56, 56), (7, 7), 1, 64, 64),
    "1x1, 2,048 to 512 channels, 14x14": ((14, 14), (1, 1), 1, 2048, 512),
    "7x7 depthwise, 96 channels, 56x56": ((56, 56), (7, 7), 96, 1, 1),
    "63x63, one channel, 512x512": ((512, 512), (63, 63), 1, 1, 1),
    "4,096 taps, 200,000 samples": ((200_000,), (4096,), 1, 1, 1),
    "3x3 weight gradient, 128 channels, 56x56": ((56, 56), (3, 3), 1, 128, 128, "conv_grad_weight"),
    "3x3 weight gradient, 16 channels, 1000x1000": ((1000, 1000), (3, 3), 1, 16, 16, "conv_grad_weight"),
}

if __name__ == "__main__":
    target = Target(sys.argv[1] if sys.argv[1:] else "cpu")
    for name, sizes in ROWS.items():
        errors = (measured_error(target, sizes, precision=precision) for precision in ("highest", "high", "fast"))
        print("|", " | ".join([name, *(f"{error:.1e}".replace("e-0", "e-") for error in errors)]), "|")
