"""PyTorch's `TCPStore` listens on every interface, and these tests fork from a loaded PyTorch.

So those in isolated/ are collected only by a process of their own, inside a network namespace.
"""

from tests.dask import namespace

collect_ignore_glob = ["test_*.py"] if namespace.is_inside() else ["isolated"]
