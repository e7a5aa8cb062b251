"""Every operation's rule, built from operations so that it is deterministic and can be differentiated again."""

from convjit.torch.gradients import convolution, filters, pooling

__all__ = ["convolution", "filters", "pooling"]
