"""A back end for `torch.distributed`. Importing this registers it under the name "ferrule"."""

from ferrule.torch._backend import register
from ferrule.torch._shrinking import shrink

__all__ = ["shrink"]

register()
