"""The hash table against a dict, and copies through segments against NumPy."""

import random

import numpy as np
import pytest

from tests.protocol.compiled import compiled

structures = compiled("structures")


@pytest.mark.parametrize("keys", [3, 20, 2000])
def test_table_agrees_with_a_dict_as_it_grows_and_shrinks(keys):
    rng, table, model = random.Random(keys), structures.HashTable(), {}
    universe = [0, 2**64 - 1, *(number << rng.choice([0, 32, 52]) for number in range(1, keys))]
    for share_added in [0.9, 0.1, 0.5] * 3:
        for value in range(1, 4000):
            key = rng.choice(universe)
            if rng.random() >= share_added:
                table.remove(key)
                model.pop(key, None)
            elif key not in model:
                assert table.add(key, value)
                model[key] = value
            assert table.get(key) == model.get(key)
        assert len(table) == len(model)
        assert [table.get(key) for key in universe] == [model.get(key) for key in universe]
    for key in model:
        table.remove(key)
    assert (len(table), table.capacity) == (0, 8)


def some_views(rng):
    """Arrays of any strides, and the arrays that they lie in."""
    views, bases = [], []
    for _ in range(rng.randint(1, 6)):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        dtype = np.dtype(rng.choice(["u1", "u2", "u4", "u8", "S3", "S16"]))
        bases.append(
            np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), "u1").copy()
        )
        view = bases[-1].view(dtype).reshape(shape)
        view = view[
            tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 1, 2, -1])) for _ in shape)
        ]
        views.append(view.transpose(rng.sample(range(len(shape)), len(shape))))
    return views, bases


def some_range(rng, size):
    start = rng.choice([0, rng.randint(0, size)])
    return start, rng.choice([size - start, rng.randint(0, size - start)])


def joined(arrays):
    return b"".join(array.tobytes() for array in arrays)


@pytest.mark.parametrize("seed", range(20))
def test_any_range_of_strided_memory_is_read_and_written_in_c_order(seed):
    rng = random.Random(seed)
    for _ in range(50):
        views, bases = some_views(rng)
        flat, untouched = joined(views), joined(bases)
        start, size = some_range(rng, len(flat))
        memory = structures.Slice(views, start, size)
        offset, count = some_range(rng, size)
        begin, end = start + offset, start + offset + count
        assert memory.read(offset, count) == flat[begin:end]

        listed, pieces = memory.gather(offset, count)
        assert b"".join(pieces) == flat[begin : begin + listed]
        assert count == 0 or listed == memory.unstrided(offset, count)

        inverse = bytes(255 - byte for byte in flat[begin:end])
        memory.write(offset, inverse)
        assert joined(views) == flat[:begin] + inverse + flat[end:]
        assert sum(old != new for old, new in zip(untouched, joined(bases), strict=True)) == count
