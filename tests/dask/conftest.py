"""Dask listens on every interface, and finds its own address by aiming a socket at a public one.

So the tests in isolated/ are collected only inside the namespace that tests.dask.namespace makes.
"""

from tests.dask import namespace

collect_ignore_glob = ["test_*.py"] if namespace.is_inside() else ["isolated"]
