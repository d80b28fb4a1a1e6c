"""Visits every state that a small model can reach, whatever the order of its steps."""

import enum
import pickle

_FLAT = {type(None), bool, int, str, bytes}
_PLAIN = (*_FLAT, tuple, enum.Enum)


def explore(world):
    """Yields each state in which nothing is left to happen but injected faults.

    A world has `steps()` and `faults()`, which list (method name, *arguments). A failed assertion
    shows the steps that led to it.
    """
    pending = [(pickle.dumps(world), ())]
    seen = set()
    while pending:
        saved, path = pending.pop()
        assert len(path) < 200, f"it never comes to rest: {path}"
        world = pickle.loads(saved)
        steps = world.steps()
        if not steps:
            world.path = path
            yield world
        for step in steps + world.faults():
            after = pickle.loads(saved)
            try:
                getattr(after, step[0])(*step[1:])
            except Exception as error:
                error.add_note(f"after {(*path, step)}")
                raise
            if (key := _fingerprint(after, {})) not in seen:
                seen.add(key)
                pending.append((pickle.dumps(after), (*path, step)))


def _fingerprint(value, numbers):
    """Equal for worlds of the same shape, whatever the identity of their objects."""
    if isinstance(value, dict):
        return frozenset([(key, _fingerprint(value[key], numbers)) for key in sorted(value)])
    if isinstance(value, list):
        items = value
    elif isinstance(value, _PLAIN):
        return (type(value), value)
    elif id(value) in numbers:
        return numbers[id(value)]
    else:
        numbers[id(value)] = f"object {len(numbers)}"
        items = vars(value).values()
    return tuple([item if type(item) in _FLAT else _fingerprint(item, numbers) for item in items])
