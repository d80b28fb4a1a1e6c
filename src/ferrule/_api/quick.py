"""The bodies of the blocking `recv` and `recv_into`, in the form that CPython calls fastest.

It looks up each keyword-only default in a dictionary, which is a seventh of a small receive. So
these take ordinary parameters, and `_` catches a positional argument that the real signature
would refuse, such as the size in a socket's `recv(4096)`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
_BY_NAME = "takes tag and timeout by name only, and no size"


def recv(self: Any, _: Any = None, tag: Any = 0, timeout: Any = None) -> Any:
    if _ is not None:
        raise TypeError(f"recv() {_BY_NAME}")
    return self._whole[None:tag:timeout]


def recv_into(self: Any, buffer: Any, _: Any = None, tag: Any = 0, timeout: Any = None) -> Any:
    if _ is not None:
        raise TypeError(f"recv_into() {_BY_NAME}")
    return self._into[buffer:tag:timeout]


def implemented_by(body: Callable[..., Any]) -> Callable[[MethodT], MethodT]:
    """The method that it decorates gives only its name, signature and docstring."""

    def replace(method: MethodT) -> MethodT:
        return cast(MethodT, functools.update_wrapper(body, method))

    return replace
