"""Packages that are imported on first use."""

import importlib
import sys
from typing import Any


def need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"ferrule needs {package} for this value; try `pip install {package}`", name=package
        ) from error


def loaded_class(module: str, name: str) -> Any:
    """For `isinstance`: until its module is loaded, nothing is an instance of a class."""
    return getattr(sys.modules.get(module), name, ())
