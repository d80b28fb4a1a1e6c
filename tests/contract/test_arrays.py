import json
import random
import tracemalloc

import numpy as np
import pytest

import ferrule

SCALARS = [
    *("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16", "G"),
    *("M8[ns]", "M8[D]", "M8[25s]", "m8[us]", "m8", "S1", "S7", "U1", "U5", "V3"),
]
MAGIC = b"\x89array1"


def random_dtype(rng, depth=0):
    if depth == 2 or rng.random() < 0.65:
        return np.dtype(rng.choice(SCALARS)).newbyteorder(rng.choice("<>"))
    fields = [
        (rng.choice([name, ("title " + name, name)]), random_dtype(rng, depth + 1), shape)
        for name in rng.sample(["a", "O", "é", "x:y", "f 0"], rng.randint(1, 4))
        for shape in [rng.choice([(), (), (2,), (2, 3)])]
    ]
    dtype = np.dtype(fields, align=rng.random() < 0.5)
    # Picking fields leaves gaps, and puts them out of order.
    return dtype[rng.sample(dtype.names, rng.randint(1, len(fields)))]


def random_array(rng):
    dtype = random_dtype(rng)
    shape = rng.choices([0, 1, 2, 3, 5], [1, 3, 5, 5, 5], k=rng.randint(0, 4))
    offset = rng.choice([0, 0, 1])
    data = rng.randbytes(offset + dtype.itemsize * int(np.prod(shape)))
    array = np.ndarray(shape, dtype, data, offset, order=rng.choice("CF"))
    if rng.random() < 0.4:
        array = array[(*(slice(None, None, rng.choice([1, -1, 2, -3])) for _ in shape), ...)]
    if rng.random() < 0.3:
        array = array.transpose(rng.sample(range(array.ndim), array.ndim))
    return np.broadcast_to(array, (2, *array.shape)) if rng.random() < 0.1 else array


def bits(array):
    """Unlike values, these tell one NaN from another."""
    return array.view((np.void, array.itemsize)).tobytes() if array.nbytes else b""


def assert_same(got, array):
    assert type(got) is np.ndarray
    assert (got.dtype, got.shape) == (array.dtype, array.shape)
    assert bits(got) == bits(array)
    assert got.flags.writeable
    assert got.flags.aligned


def returned(mirror, array):
    mirror.send_array(array)
    return mirror.recv_array()


class Tensor:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class CudaArray:
    @property
    def __cuda_array_interface__(self):
        return {}


def test_random_arrays_keep_dtype_shape_and_values(route, mirror):
    for seed in range(40 if route.transport == "rdma" else 500):
        array = random_array(random.Random(f"{route.front} {seed}"))
        assert_same(returned(mirror, array), array)


def test_unusual_arrays_and_tensors_arrive(mirror):
    for array in (
        np.float32(1.5),
        np.array("text"),
        np.zeros((2, 3), []),
        np.zeros(3, "V0"),
        np.zeros(3, [("empty", "S0"), ("none", "i4", (0,))])["empty"],
        np.zeros((0, 1 << 40), "i1"),
        np.array(["NaT"], "M8"),
        np.rec.array([(1, 2.0)]),
        np.ones((1,) * 32),
    ):
        assert_same(returned(mirror, array), np.asarray(array))
    assert returned(mirror, np.zeros(1, np.dtype("i1,i8", align=True))).dtype.isalignedstruct
    array = np.arange(12.0).reshape(3, 4)[:, ::2]
    assert_same(returned(mirror, Tensor(array)), array)


def test_contiguous_array_is_not_copied_on_the_way_out(connection, remote, large):
    array = np.arange(large // 64 * 8).reshape(8, -1)
    for view in (array, array.T):
        remote.start(lambda connection: len(connection.recv_parts()[1]))
        connection.send_array(view[:0], tag=1)  # whatever is imported on first use
        tracemalloc.start()
        try:
            connection.send_array(view)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert remote.result() == array.nbytes
        assert peak < array.nbytes / 4


def test_large_array_keeps_its_order(mirror, large):
    array = np.arange(large // 64 * 8).reshape(8, -1).T
    got = returned(mirror, array)
    assert np.array_equal(got, array)
    assert got.flags.f_contiguous


def test_what_would_not_survive_is_refused_and_nothing_is_sent(mirror):
    for value, reason in (
        (np.array([None]), "pointers"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), "pointers"),
        (np.ma.masked_array([1, 2], [0, 1]), "mask"),
        (CudaArray(), "GPU"),
        (Tensor(np.zeros(1), device=2), "GPU"),
        ([1, 2], "list"),
    ):
        for send in (mirror.send_array, mirror.send):
            with pytest.raises(TypeError, match=reason):
                send(value)
    with pytest.raises(TypeError, match="view it"):
        mirror.send_array(np.zeros(1, ("i4", [("low", "i2"), ("high", "i2")])))
    assert mirror.stats()["messages_sent"] == 0
    assert_same(returned(mirror, np.eye(2)), np.eye(2))


def test_other_message_stays_queued_and_a_timeout_loses_nothing(mirror):
    with pytest.raises(TimeoutError):
        mirror.recv_array(timeout=0.01)
    mirror.send(b"plain")
    mirror.send_array(np.eye(2))
    with pytest.raises(ValueError, match="still queued"):
        mirror.recv_array()
    assert mirror.recv() == b"plain"
    assert_same(mirror.recv_array(), np.eye(2))


def described(**changes):
    return json.dumps({"dtype": "<i8", "shape": [1], "order": "C"} | changes).encode()


def structure(**changes):
    fields = {"names": ["a"], "formats": ["<i8"], "offsets": [0], "titles": [None]}
    return described(dtype=fields | {"itemsize": 8, "aligned": False} | changes)


BAD_DESCRIPTIONS = [
    described(shape=[1 << 40]),
    described(dtype="|O"),
    *(described(shape=shape) for shape in ([0], [-1], [-1, -1], [1.0], [True], 1, [1] * 65)),
    *(described(dtype=dtype) for dtype in ("|O8", "<i3", "i4,i4", "<M8[0s]", ["<i4", [2]], 8)),
    described(order="K"),
    structure(formats=["|O"]),
    structure(offsets=[4]),
    structure(offsets=[-8]),
    structure(itemsize=1 << 70),
    # Each of these wraps around in NumPy's own arithmetic.
    structure(offsets=[2**31 - 4]),
    structure(formats=[["<i8", [2**29 + 1]]]),
    described(dtype=f"<U{2**30 + 2}"),
    *(b"", b"[]", b"{}", b"\xff\x1b", b"[" * 50_000),
]


def test_description_that_disagrees_with_its_payload_ends_the_connection(route, connect, remote):
    for description in BAD_DESCRIPTIONS[: 2 if route.transport == "rdma" else None]:
        connection = connect()
        parts = [MAGIC + described(), bytes(8)], [MAGIC + description, bytes(8)]
        remote.call(lambda connection: [connection.send_parts(each) for each in parts])  # noqa: B023
        assert connection.recv_array().tolist() == [0]
        with pytest.raises(ferrule.ProtocolError, match="bad array") as caught:
            connection.recv_array()
        assert str(caught.value).isprintable()
        assert connection.closed
