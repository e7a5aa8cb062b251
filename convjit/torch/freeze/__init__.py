"""`freeze`: a model as a few compiled runs.

For each new shape of input, `module` goes `trace -> passes -> program`. The program's stretches of our operators go
`stretch -> lowering -> arena -> dispatch.link`.
"""

from convjit.torch.freeze.module import freeze

__all__ = ["freeze"]
