"""Lets one test, written with plain calls, drive `ferrule` or `ferrule.aio`."""

import importlib
import inspect
import random

import ferrule


def payload(size, seed=0):
    """Bytes whose period is prime, so that a piece in the wrong place shows."""
    block = random.Random(seed).randbytes(min(size, 65521))
    return (block * (size // 65521 + 1))[:size]


def outcome(call, *args, **kwargs):
    """What it returns, or the name of what it raises."""
    try:
        return call(*args, **kwargs)
    except OSError as error:
        return type(error).__name__


class Awaited:
    """An object of `ferrule.aio`, whose methods run the loop until they are done."""

    def __init__(self, target, loop):
        self.target, self.loop = target, loop
        self.items = {}  # of a selector

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if not callable(value):
            return value

        def call(*args, **kwargs):
            if name == "wait" and args:
                given = {operation.target: operation for operation in args[0]}
                return [given[done] for done in self.run(value(given, **kwargs))]
            if name in ("register", "unregister") and isinstance(args[0], Awaited):
                self.items[args[0].target] = args[0]
                return value(args[0].target)
            if name == "select":
                return [self.items[item] for item in self.run(value(**kwargs))]
            return self.run(value(*args, **kwargs))

        return call

    def run(self, result):
        if inspect.isawaitable(result) and not isinstance(result, ferrule.aio.Operation):
            result = self.loop.run_until_complete(result)
        if type(result).__module__ in ("ferrule._api.asynchronous", "ferrule._api.aio_selector"):
            return Awaited(result, self.loop)
        return result

    def __enter__(self):
        return self.run(self.target.__aenter__())

    def __exit__(self, *details):
        return self.run(self.target.__aexit__(*details))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.run(anext(self.target))
        except StopAsyncIteration:
            raise StopIteration from None


def open_front(name):
    """Something with `listen`, `connect` and `wait`. Unless it blocks, it has a `loop` too."""
    if name == "blocking":
        return ferrule
    loop = importlib.import_module(name).new_event_loop()
    return Awaited(importlib.import_module("ferrule.aio"), loop)
