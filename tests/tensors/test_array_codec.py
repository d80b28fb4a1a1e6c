import json
import random
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from ferrule import ProtocolError
from ferrule._api import arrays
from tests.contract.test_arrays import BAD_DESCRIPTIONS, assert_same, random_array
from tests.tensors.engine import (
    Exporter,
    bits,
    carry,
    land,
    landed,
    peak_of,
    returned,
    size_of,
    zeros_like,
)

ML_DTYPES = [
    np.dtype(kind)
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]


def test_random_arrays_arrive_and_land_in_any_order():
    for seed in range(400):
        rng = random.Random(seed)
        array = random_array(rng)
        assert_same(returned(arrays, array), array)
        into = zeros_like(rng, array)
        assert landed(arrays, array, into) is into
        assert bits(into) == bits(array)


@pytest.mark.parametrize("dtype", ML_DTYPES, ids=str)
def test_ml_dtypes_arrive(dtype):
    for each in dtype, dtype.newbyteorder(), np.dtype([("a", dtype, 2), ("b", "i1")]):
        array = np.frombuffer(bytes(range(6 * each.itemsize)), each)[::2]
        got = returned(arrays, array)
        assert bits(got) == bits(array)
        assert got.dtype == each or (each.itemsize == 1 and got.dtype == dtype)


@pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_tensors_and_arrays_of_one_dtype_stand_for_each_other(name):
    tensor = torch.arange(6.0).view(2, 3).to(getattr(torch, name)).T
    for source in tensor, Exporter(tensor):
        array = returned(arrays, source)
        assert array.dtype == np.dtype(getattr(ml_dtypes, name, name))
        assert array.astype("f4").tolist() == tensor.float().tolist()
    into = torch.zeros(3, 2, dtype=tensor.dtype)
    assert bits(landed(arrays, array, into)) == bits(tensor)


def test_missing_library_or_dtype_leaves_the_message_for_a_tensor(monkeypatch):
    packed = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(ImportError, match="no dtype 'float4_e2m1fn_x2'"):
        returned(arrays, packed)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    tensor = torch.ones(2, dtype=torch.bfloat16)
    with pytest.raises(ImportError, match="pip install ml_dtypes"):
        returned(arrays, tensor)
    assert landed(arrays, tensor, torch.zeros_like(tensor)).tolist() == [1, 1]


def test_titles_arrive_as_they_are_or_are_refused():
    for title in "t", ("a", 1), ["a", ("b", [None])], b"\xff", 1.5, True, 7, (), ("tuple", []):
        got = returned(arrays, np.zeros(1, [((title, "x"), "i4")]))
        assert repr(got.dtype.fields["x"][2]) == repr(title)
    for title in {1: 2}, (object(),), np.float64(1), 1 << 20_000:
        with pytest.raises(TypeError, match="title"):
            arrays.encode(np.zeros(1, [((title, "x"), "i4")]))


def test_nothing_is_copied_on_either_side():
    broadcast = np.broadcast_to(np.arange(4.0), (1 << 40, 4))
    assert size_of(arrays.encode(broadcast)[1]) == broadcast.nbytes
    strided = np.zeros((1024, 1024))[:, ::2]
    parts, peak = peak_of(lambda: arrays.encode(strided))
    assert peak < strided.nbytes / 16
    parts = carry(parts)
    assert np.shares_memory(arrays.decode(parts), np.frombuffer(parts[1]))


def test_into_that_differs_is_refused():
    for into, reason in (
        (np.zeros((3, 2), "f4"), r"shape \(2, 3\) .* \(3, 2\)"),
        (np.zeros((2, 3), "i4"), "float32 .* int32"),
        (np.zeros((2, 3), ">f4"), "float32 .* >f4"),
        (torch.zeros((2, 3), dtype=torch.bfloat16), "float32 .* bfloat16"),
    ):
        with pytest.raises(ValueError, match=reason + ".*still queued"):
            landed(arrays, np.ones((2, 3), "f4"), into)
    with pytest.raises(ValueError, match="dtype"):
        landed(arrays, torch.ones(1, dtype=torch.bfloat16), torch.ones(1, dtype=torch.int16))
    with pytest.raises(ValueError, match="not an array"):
        land(arrays.planner(np.zeros(1)), [b"plain"])


def test_into_that_cannot_hold_the_values_is_refused():
    for into in torch.zeros(1).expand(2), torch.zeros(4).unfold(0, 2, 1):
        with pytest.raises(ValueError, match="share memory"):
            arrays.planner(into)
    with pytest.raises(TypeError, match="writable"):
        arrays.planner(np.frombuffer(bytes(8)))
    with pytest.raises(TypeError, match="overwrite the rest"):
        arrays.planner(np.zeros(2, "i4,i4")[["f0"]])


def test_autograd_notices_even_a_receive_that_never_finishes():
    weight = torch.nn.Parameter(torch.zeros(2))
    description, _ = arrays.encode(torch.ones(2))
    plan = arrays.planner(weight)
    assert weight._version == 0
    _, finish = plan(description, [8])
    begun = weight._version
    finish()
    assert 0 < begun < weight._version


def test_lying_description_is_a_protocol_error():
    def described(dtype, shape):
        return json.dumps({"dtype": dtype, "shape": shape, "order": "C"}).encode()

    plan = arrays.planner(np.zeros(1, "i8"))
    for description in *BAD_DESCRIPTIONS, described("<bfloat16:2", [3]), described("<i8", ""):
        for receive in arrays.decode, lambda parts: land(plan, parts):
            with pytest.raises(ProtocolError, match="bad array") as caught:
                receive(carry([b"\x89array1" + description, bytes(8)]))
            assert str(caught.value).isprintable()
    with pytest.raises(ProtocolError, match="size"):
        arrays.decode(carry([b"\x89array1" + described("<bfloat16:8", [1]), bytes(8)]))
