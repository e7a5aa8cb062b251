"""Bad input gets a ValueError or TypeError that names the argument and says what would work."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import convjit

X, W = np.ones((2, 6, 8, 4), np.float32), np.ones((3, 3, 4, 6), np.float32)
Y = np.ones((2, 4, 6, 6), np.float32)
CONSTANT = {"padding": 1, "padding_mode": "constant"}

conv = partial(convjit.conv2d, x=X, w=W)
transpose = partial(convjit.conv_transpose2d, x=Y, w=W)
grad_input = partial(convjit.conv_grad_input, dy=Y, w=W, x_shape=X.shape)
grad_weight = partial(convjit.conv_grad_weight, x=X, dy=Y, w_shape=W.shape)
pool = partial(convjit.max_pool2d, x=X, window=2)
pad = partial(convjit.pad, x=X, padding=1)
filter_ = partial(convjit.filter2d, x=X, kernel=np.ones((3, 3)))
separable = partial(convjit.separable_filter, x=X, kernels=[[1], [1]])
layer = partial(convjit.Conv, w=W)
shape = partial(convjit.output_shape, x_shape=X.shape, w_shape=W.shape)
coverage = partial(convjit.coverage, size=5, kernel=3)
field = partial(convjit.receptive_field, layers=[{"kernel": 3}] * 3)

BAD_VALUES = [
    *((conv, {"bias": number}, r"bias has shape \(\).*\(6,\)") for number in (2, True)),
    (conv, {"padding_mode": "BORDER_REFLECT"}, "is 'symmetric' here"),
    (conv, {"backend": "gpu"}, "A GPU is 'cuda'"),
    (separable, {"kernels": np.ones((3, 3))}, "filter2d"),
    (conv, {"padding": "SAM"}, "padding='SAM'.*'VALID'.*Did you mean 'SAME'"),
    (conv, {"padding": "reflect"}, "padding_mode='reflect'"),
    (conv, {"padding": [1, 2, 3, 4]}, r"ambiguous.*\(top, bottom\), \(left, right\)"),
    (conv, {"padding": [1, 2, 3]}, r"padding=\[1, 2, 3\] has 3 entries"),
    (conv, {"padding": [(1, 2, 3), 0]}, r"padding.*\(before, after\)"),
    (conv, {"padding": [[1, 1], [1, 1], [1, 1], [0, 0]]}, "padding.*batch and channel"),
    (conv, {"padding": -2}, "empty on spatial axis 0"),
    (conv, {"padding": 10**12}, "padding.*1,000,000,000,000"),
    (conv, {"padding": 10**7}, r"shape \(2, 20000004, 20000006, 6\).*bytes"),
    (conv, {"padding": "FULL", "dilation": 2**26}, "padding.*limit"),
    *((conv, {"padding": "CAUSAL", "padding_mode": mode}, "future") for mode in ("reflect", "symmetric", "wrap")),
    (conv, {"padding_mode": "mirror"}, "SciPy's 'mirror'.*is 'reflect' here"),
    (conv, {"padding_mode": "nearest"}, "is 'replicate' here"),
    (conv, {"padding_mode": "same"}, "pass it as `padding`"),
    (conv, {"padding_mode": ["zeros"] * 3}, "padding_mode.*3 entries"),
    (conv, {"padding_value": 1}, "padding_value=1.*padding_mode='constant'"),
    (conv, {"padding_value": [1, 2], **CONSTANT}, r"padding_value.*one per channel \(4\)"),
    *((conv, {"x": X.astype(np.uint8), "padding_value": v, **CONSTANT}, "0 to 255") for v in (-1, 256, 0.5, np.nan)),
    (conv, {"stride": 0}, "stride must be at least 1"),
    (conv, {"stride": [2, 1, 1, 1]}, "stride.*batch and channel"),
    (conv, {"dilation": -1}, "dilation must be at least 1"),
    (conv, {"dilation": 3}, "spans 7 cells"),
    (conv, {"groups": 0}, "groups must be at least 1"),
    (conv, {"w": np.ones((3, 3, 2, 6))}, "would fit groups=2"),
    (conv, {"w": np.ones((3, 3, 1, 6)), "groups": 4}, "groups=4 does not divide the 6"),
    (conv, {"w": np.ones((3, 3, 4, 1)), "groups": 4}, "Keras"),
    (conv, {"w": np.ones((5, 6, 3, 3))}, "would fit layout='channels_first'"),
    (conv, {"w": np.ones((3, 3))}, "use filter2d"),
    (conv, {"w": np.ones((0, 3, 4, 6))}, r"w has shape \(0, 3, 4, 6\)"),
    (conv, {"x": X[:, :0], "padding": 3}, "at least 1"),
    (conv, {"x": X[None]}, "2-D convolution"),
    (conv, {"x": 1.0}, "2-D convolution"),
    (conv, {"x": [[1, 2], [3]]}, "x is not a rectangular"),
    (conv, {"layout": "HWCN"}, "layout='HWCN'.*'channels_last'"),
    (conv, {"activation": "swish"}, "'silu'"),
    (conv, {"activation": "prelu"}, "Give its slopes too"),
    (conv, {"activation": ("relu", 0.2)}, "neither a name nor"),
    (conv, {"activation": ("prelu", [0.1] * 97)}, "97 slopes"),
    (conv, {"precision": "low"}, "precision='low'.*'highest', 'high', 'fast'"),
    (conv, {"backend": "tpu"}, "backend='tpu'.*'cpu'"),
    (conv, {"bias": np.ones(4)}, r"bias has shape \(4,\).*\(6,\)"),
    (conv, {"residual": Y[:1]}, r"residual has shape \(1, 4, 6, 6\).*\(2, 4, 6, 6\)"),
    (conv, {"out": Y[:1].copy()}, r"out has shape \(1, 4, 6, 6\).*\(2, 4, 6, 6\)"),
    (conv, {"out": np.broadcast_to(Y, Y.shape)}, "out is read-only"),
    (conv, {"out": as_strided(Y.copy(), strides=(0, *Y.strides[1:]))}, "out may overlap itself"),
    (transpose, {"x": X}, "x.*4 channels.*takes 6"),
    (transpose, {"stride": 2, "output_size": (9, 15)}, r"output_size.*\(9, 13\) to \(10, 14\)"),
    (transpose, {"output_size": (3, 6, 8, 4)}, "output_size.*batch or channels"),
    (transpose, {"padding": 3}, "padding=3 crops the whole"),
    (grad_input, {"x_shape": (2, 7, 8, 4)}, r"dy has shape \(2, 4, 6, 6\).*\(2, 5, 6, 6\)"),
    (grad_input, {"x_shape": (-1, 6, 8, 4)}, "x_shape must be at least 0"),
    (grad_weight, {"w_shape": (2, 2, 4, 6)}, "dy has shape"),
    (pool, {"window": 0}, "window must be at least 1"),
    (pool, {"window": 7}, "spans 7 cells"),
    (pool, {"x": X[None]}, "x has shape"),
    (pool, {"padding_value": 1}, "padding_mode='constant'"),
    (pad, {"padding": (1, 2)}, r"ambiguous.*\[\(before, after\), ...\]"),
    (pad, {"padding": (1, 1, 2, 2)}, "ambiguous"),
    (pad, {"padding": -3}, "empty"),
    (pad, {"padding": []}, "padding=.*0 entries"),
    (filter_, {"kernel": np.ones(3)}, "filter2d takes a 2-D kernel"),
    (filter_, {"kernel": np.ones((0, 3))}, "at least 1"),
    (filter_, {"axes": (1, 1)}, "axes.*different"),
    (filter_, {"axes": (0, 4)}, "axes must be at most 3"),
    (filter_, {"x": np.ones(5)}, "at least 2 axes"),
    (separable, {"kernels": [1, 2, 1]}, r"kernels.*\[k, k\]"),
    (separable, {"kernels": [[1]] * 4}, "one to three"),
    (layer, {"padding": "SAM"}, "padding='SAM'"),
    (layer, {"groups": 4}, "groups=4 does not divide"),
    (layer, {"bias": np.ones(4)}, "bias has shape"),
    (layer, {"backend": "tpu"}, "backend='tpu'"),
    (shape, {"x_shape": (2, 6, 8, 5)}, "5 channels"),
    (shape, {"precision": "low"}, "precision='low'"),
    (shape, {"activation": "swish"}, "activation='swish'"),
    (coverage, {"kernel": 6}, "spans 6 cells"),
    (coverage, {"size": (5,) * 4}, "1 to 3"),
    (field, {"input_size": 6}, r"layers\[2\]"),
]
BAD_TYPES = [
    (shape, {"x_shape": np.int64}, "x_shape must be a sequence"),
    (shape, {"x_shape": X}, r"x_shape.*array of shape \(2, 6, 8, 4\)"),
    (transpose, {"output_padding": 1}, "Here that is 'output_size'"),
    *(
        (conv, {"x": X.astype(dtype)}, f"x has type {np.dtype(dtype)}.*float32")
        for dtype in ("u8", "clongdouble", "O", "U1")
    ),
    (conv, {"x": np.ma.masked_array(X)}, "x is a masked array"),
    (conv, {"x": None}, "x must be an array"),
    (conv, {"x": "photo.png"}, "x has type"),
    (conv, {"bias": "SAME"}, "bias has type"),
    (conv, {"stride": 1.5}, "stride takes whole numbers"),
    (conv, {"stride": np.int64}, "stride takes whole numbers"),
    (conv, {"padding": None}, "padding must be.*SAME.*not None"),
    (conv, {"padding": True}, "padding takes"),
    (conv, {"padding_mode": None}, "padding_mode must be one of"),
    (conv, {"padding_value": "0"}, "padding_value must be a real number"),
    (conv, {"activation": np.tanh}, "activation must be one of 'relu'"),
    (conv, {"out": Y.astype(np.float64)}, "out has type float64.*float32"),
    (conv, {"out": Y.tolist()}, "out must be"),
    (transpose, {"strides": 2}, "no option 'strides'.*Did you mean 'stride'"),
    (grad_input, {"activation": "relu"}, "no option 'activation'"),
    (grad_weight, {"w_shape": 3}, "w_shape must be a sequence"),
    (pool, {"ceil_mode": "yes"}, "ceil_mode must be True or False"),
    (pad, {"padding": "SAME"}, "resolve_padding"),
    (filter_, {"dtype": "float128ish"}, "dtype must be a type"),
    (filter_, {"dtype": bool}, "dtype cannot be bool"),
    (filter_, {"mode": "reflect"}, "no option 'mode'"),
    (separable, {"kernels": 3}, "kernels must be a sequence"),
    (layer, {"w": W.astype(np.uint64)}, "w has type uint64"),
    (field, {"layers": [3, 3]}, "layers must be a list of dicts"),
]


@pytest.mark.parametrize(
    ("error", "function", "change", "message"),
    [
        pytest.param(error, *row, id=f"{row[0].func.__name__}-{'-'.join(row[1])}")
        for error, rows in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for row in rows
    ],
)
def test_bad_input(error, function, change, message):
    function()  # so the change alone is at fault
    with pytest.raises(error, match=message):
        function(**change)


def test_a_refused_call_leaves_out_alone():
    out = np.full_like(Y, 7)
    for function, change, _ in BAD_VALUES + BAD_TYPES:
        if function is conv and "out" not in change:
            with pytest.raises((ValueError, TypeError)):
                conv(**change, out=out)
    assert (out == 7).all()
