"""What the notebooks share: the back end that they run on, and their ways of drawing."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle

import convjit

ON_GPU = any(status for name, status in convjit.backends().items() if name in ("cupy", "numba-cuda"))
BACKEND = "cuda" if ON_GPU else "cpu"

BLUE, GREY, ORANGE = "#4c8fc7", "#d9d9d9", "#e8822a"
plt.rcParams.update(
    {
        "figure.constrained_layout.use": True,
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def panels(pictures, columns=None, size=2.2, aspect=1, colorbar=None, **style):
    """Draw each picture under its title, and return the axes. `style` goes to `imshow`."""
    columns = columns or len(pictures)
    rows = -(-len(pictures) // columns)
    figure, axes = plt.subplots(rows, columns, figsize=(columns * size, rows * (size / aspect + 0.4)), squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    for ax, (title, picture) in zip(axes.flat, pictures.items(), strict=False):
        image = ax.imshow(picture, **style)
        ax.set_title(title)
    if colorbar:
        figure.colorbar(image, ax=axes, shrink=0.8, label=colorbar)
    return list(axes.flat)


def grids(arrays, **layout):
    """Draw small arrays with their numbers, on one colour scale, and return the axes."""
    low, high = min(map(np.min, arrays.values())), max(map(np.max, arrays.values()))
    largest = max(max(array.shape) for array in arrays.values())
    axes = panels(arrays, cmap="Blues", vmin=low - 0.2 * (high - low), vmax=2 * high - low, **layout)
    for ax, array in zip(axes, arrays.values(), strict=False):
        for (row, column), value in np.ndenumerate(array):
            ax.text(column, row, f"{value:g}", ha="center", va="center")
            outline(ax, row, column, 1, 1, color="white", linewidth=1)
        middle = array.shape[1] / 2 - 0.5
        ax.set(xlim=(middle - largest / 2, middle + largest / 2), ylim=(largest - 0.5, -0.5))
    return axes


def outline(ax, top, left, height, width, color=ORANGE, linewidth=2):
    corner = (left - 0.5, top - 0.5)
    ax.add_patch(Rectangle(corner, width, height, fill=False, color=color, linewidth=linewidth, clip_on=False))


def windows(size, kernel, paddings, stride=1, dilation=1):
    """For each padding: the input in blue, its padding in grey, and under them the taps of each output."""
    options = {"stride": stride, "dilation": dilation}
    outputs = [convjit.output_shape([size], [kernel], padding=padding, **options)[0] for padding in paddings]
    figure_size = (3 * len(paddings), 0.8 + 0.2 * max(outputs))
    _, axes = plt.subplots(1, len(paddings), figsize=figure_size, sharex=True, sharey=True)
    for ax, padding, count in zip(axes, paddings, outputs, strict=True):
        ((before, after),) = convjit.resolve_padding(size, kernel, padding=padding, **options)
        cells = np.arange(-before, size + after)
        ax.bar(cells, 0.9, 0.9, bottom=0.3, color=np.where((cells >= 0) & (cells < size), BLUE, GREY))
        for output in range(count):
            taps = output * stride - before + np.arange(kernel) * dilation
            ax.bar(taps, 0.7, 0.9, bottom=-output - 1, color=ORANGE)
        name = padding if isinstance(padding, str) else f"padding={padding}"
        ax.set(title=f"{name}: pads ({before}, {after}), {count} outputs", aspect=1)
        ax.set_axis_off()
