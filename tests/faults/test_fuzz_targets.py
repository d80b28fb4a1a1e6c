"""The fuzzers' targets, on their seeds and on seeded mutations of them, without atheris."""

import random

import pytest

from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_parser_survives_mutated_input(name):
    target, seeds = TARGETS[name]
    rng, inputs = random.Random(name), seeds()
    for data in inputs:
        target(data)
    for _ in range(1000):
        data = bytearray(rng.choice(inputs) + rng.choice([b"", *inputs]))
        for _ in range(rng.randrange(4) if data else 0):
            data[rng.randrange(len(data))] = rng.randrange(256)
        target(bytes(data))
