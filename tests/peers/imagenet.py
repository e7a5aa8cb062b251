"""A photograph for networks that were trained on ImageNet: scikit-image's `chelsea`, by Stefan van der Walt (CC0)."""

import torch
from skimage import data
from torch.nn import functional

CATS = range(281, 286)  # ImageNet's five classes of domestic cat


def cat(size, columns=slice(None)):
    """As such a network was trained to see it."""
    pixels = torch.from_numpy(data.chelsea()[:, columns]).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (functional.interpolate(pixels, size, mode="bilinear", antialias=True) - mean) / deviation
