import itertools
import random

import numpy as np
import pytest

from ferrule._api import overlap

MEMORY = bytearray(600)


def random_view(rng):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
    strides = [rng.randint(-24, 24) for _ in shape]
    offset, size = rng.randint(150, 400), rng.choice([1, 2, 3, 4])
    covered = [
        offset + byte + sum(n * stride for n, stride in zip(index, strides, strict=True))
        for index in itertools.product(*map(range, shape))
        for byte in range(size)
    ]
    return np.ndarray(shape, f"V{size}", MEMORY, offset, strides), covered


@pytest.mark.parametrize("pairwise", [0, 32])
def test_overlap_agrees_with_a_count_of_every_byte(pairwise, monkeypatch):
    monkeypatch.setattr(overlap, "_MAX_PAIRWISE", pairwise)
    rng, answers = random.Random(pairwise), set()
    for _ in range(1000):
        views, everything = [], []
        for view, covered in (random_view(rng) for _ in range(4)):
            assert overlap.overlaps_itself(view) == (len(set(covered)) < len(covered))
            if not overlap.overlaps_itself(view):
                views.append(view)
                everything += covered
        expected = len(set(everything)) < len(everything)
        assert (overlap.find_overlap(views) is not None) == expected
        answers.add(expected)
    assert answers == {False, True}
