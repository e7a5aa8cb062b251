"""What the calls in the porting tables run on: for each library, its names and some arrays of a given size."""

import re
from functools import partial
from types import SimpleNamespace

import cv2
import jax
import keras
import numpy as np
import onnxruntime
import torch
from jax import lax
from onnx import TensorProto, helper, numpy_helper
from scipy import ndimage, signal


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tensorflow(size, kernel):
    """TensorFlow's signatures over `jax.lax`, which resolves "SAME" and "VALID" by TensorFlow's rule."""
    layout = "NHWC", "HWIO", "NHWC"

    def pair(value):
        return (value, value) if isinstance(value, int) else value[1:3]

    def conv2d(x, w, strides, padding, dilations=1):
        padding = padding if isinstance(padding, str) else pair(padding)
        return lax.conv_general_dilated(x, w, pair(strides), padding, None, pair(dilations), layout)

    def conv2d_transpose(y, w, output_shape, strides, padding):  # which TensorFlow defines as the gradient
        forward = partial(conv2d, w=w, strides=strides, padding=padding)
        return jax.linear_transpose(forward, np.zeros(output_shape, y.dtype))(y)[0]

    def pool(start, combine, x, ksize, strides, padding):
        return lax.reduce_window(x, start, combine, (1, *pair(ksize), 1), (1, *pair(strides), 1), padding)

    def avg_pool2d(x, *window):
        return pool(0.0, lax.add, x, *window) / pool(0.0, lax.add, np.ones_like(x), *window)

    def pad(x, paddings, mode="CONSTANT", **value):
        return jax.numpy.pad(x, paddings, mode.lower(), **value)

    functions = {function.__name__: function for function in (conv2d, conv2d_transpose, avg_pool2d)}
    tf = SimpleNamespace(pad=pad, nn=SimpleNamespace(max_pool2d=partial(pool, -np.inf, lax.max), **functions))
    x, w = normal(2, *size, 4), normal(*kernel, 4, 6)
    return {"tf": tf, "x": x, "w": w, "y": np.array(conv2d(x, w, 2, "SAME"))}


def keras_layers(_size, _kernel):
    return dict(vars(keras.layers))


def pytorch(size, _kernel):
    return {"nn": torch.nn, "F": torch.nn.functional, "x": torch.from_numpy(normal(2, 4, *size))}


def onnx(size, kernel):
    def run(operator, x, *constants, **attributes):
        inputs = [numpy_helper.from_array(np.asarray(value), f"input{n}") for n, value in enumerate(constants)]
        node = helper.make_node(operator, ["x", *(tensor.name for tensor in inputs)], ["y"], **attributes)
        x_info, y_info = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
        graph = helper.make_graph([node], operator, [x_info], [y_info], inputs)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 22)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return session.run(None, {"x": x})[0]

    nodes = {name: partial(run, name) for name in ("Conv", "ConvTranspose", "Pad", "MaxPool", "AveragePool")}
    return nodes | {"x": normal(2, 4, *size), "w": normal(4, 4, *kernel)}


def scipy(size, kernel):
    arrays = {"x": normal(*size), "k": normal(*kernel), "s": normal(size[0]), "t": normal(kernel[0])}
    return arrays | {"np": np, "ndimage": ndimage, "signal": signal}


def opencv(size, kernel):
    shape = (*size, 3) if size[0] % 2 else size
    k = np.round(normal(*kernel) * 8) / 8  # so that sums over whole numbers are exact in any order
    arrays = {"x": normal(*shape), "image": np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), "k": k}
    return arrays | {"t": normal(kernel[0]), "u": normal(kernel[1]), "np": np, "cv2": cv2}


def evaluate(call, names, size):
    """The result of a peer's call. A layer is applied to an input of its rank, and `names` gains x, w and b."""
    result = eval(call, names)
    if not callable(result):
        return np.asarray(result)
    rank = int(re.search(r"\d", type(result).__name__)[0])
    size = (5, *size)[-rank:]
    if isinstance(result, keras.Layer):
        x = normal(2, *size, 4)
        result(x)  # which makes the weights
        result.set_weights([normal(*weight.shape) for weight in result.weights])
        weights = result.get_weights()
    else:
        x, weights = torch.from_numpy(normal(2, 4, *size)), result.requires_grad_(False).parameters()
    names.update(zip("wb", weights, strict=False), x=x)
    return np.asarray(result(x))


# By the heading of their table, with the options that the page tells the reader to add.
LIBRARIES = {
    "TensorFlow": (tensorflow, {}),
    "Keras": (keras_layers, {}),
    "PyTorch": (pytorch, {"layout": "channels_first"}),
    "ONNX": (onnx, {"layout": "channels_first"}),
    "SciPy and NumPy": (scipy, {}),
    "OpenCV": (opencv, {}),
}
