"""Arrays and tensors wherever a buffer is taken, and as messages with a dtype and a shape."""

import numpy as np
import pytest

import ferrule
from tests.contract.values import array, bits, peak_growth

DTYPES = "float32", "bfloat16", "float8_e4m3fn", "complex64"


def check_every_call(connection, remote, make, dtype):
    """The peer returns four messages, and then lends a region."""
    source = make((6, 50), dtype)
    expected = bits(source)
    size = len(expected)

    @remote.start
    def _(connection, state):
        for _ in range(4):
            connection.send(connection.recv())
        state["region"] = connection.expose(bytearray(size), writable=True)
        connection.send(state["region"].key)

    connection.send(source)
    connection.isend(source).wait()
    connection.send_many([source])
    connection.send_parts([source[:2], source[2:]])
    targets = [make((6, 50), dtype, 1) for _ in range(6)]
    assert connection.recv_into(targets[0]) == size
    assert connection.irecv_into(targets[1]).wait() == size
    assert connection.recv_parts_into([targets[2]]) == [size]
    assert connection.recv() == expected
    key = connection.recv()
    connection.put(key, source)
    connection.get(key, targets[3])
    connection.get_many(key, [0], size, into=targets[4])
    with connection.expose(targets[5], writable=True) as region:
        key = region.key
        remote.call(lambda connection: connection.put(key, expected))
    assert [bits(target) for target in targets] == [expected] * 6


def test_every_call_that_takes_a_buffer_takes_any_dtype(connection, remote, make):
    for dtype in DTYPES:
        check_every_call(connection, remote, make, dtype)


def test_every_call_that_takes_a_buffer_takes_dates(connection, remote):
    for dtype in "M8[ns]", "m8[s]", "M8[D],i2":
        check_every_call(connection, remote, array, dtype)


def test_private_data_may_be_a_tensor(serve, dial, remote, make):
    address, value = serve(), make((3, 2), "bfloat16").T
    remote.start(lambda listener, state: state.update(connection=listener.accept()))
    dial(address, private_data=value)
    assert remote.call(lambda connection: connection.private_data) == bits(value)


def test_strided_source_goes_in_c_order(mirror, make, large):
    for rows in 7, large // 2400:
        whole = make((rows, 300), "bfloat16")
        for view in whole.T, whole[:, ::3], whole[1::2, 5:], whole[:, 4], whole[:0]:
            mirror.send(view)
            assert mirror.recv() == bits(view)


def test_strided_buffer_is_refused_as_a_target(mirror, make):
    mirror.send(b"kept")
    for call in mirror.recv_into, mirror.expose, lambda view: mirror.get(bytes(16), view):
        with pytest.raises(ValueError, match="contiguous"):
            call(make((4, 4)).T)
    assert mirror.recv() == b"kept"


@pytest.mark.unsanitized
def test_contiguous_tensor_is_not_copied_either_way(connect, remote, make, large):
    connection, size = connect(max_buffered=1 << 16), max(large, 4 << 20)
    source, target = (make((size // 2,), "bfloat16", seed) for seed in (0, 1))

    @remote.start
    def _(connection):
        for _ in range(4):
            connection.send_parts(connection.recv_parts())

    def round_trips():
        connection.send(source)
        connection.recv_into(target)
        connection.send_array(source)
        connection.recv_array(into=target)

    round_trips()  # which touches the link's own buffers
    assert peak_growth(round_trips) < size / 2
    assert bits(target) == bits(source)


@pytest.mark.unsanitized
def test_broadcast_over_the_limit_is_refused_without_being_expanded(connect, make):
    connection, row, shape = connect(max_message_size=1 << 20), make((1024,)), (1 << 16, 1024)
    view = np.broadcast_to(row, shape) if make is array else row.expand(shape)

    def refusals():
        for send in connection.send, connection.send_array, connection.send_tree:
            with pytest.raises(ferrule.MessageTooLarge):
                send(view)

    assert peak_growth(refusals) < 16 << 20
    assert connection.stats()["messages_sent"] == 0


def test_array_keeps_a_dtype_that_numpy_lacks(mirror, make):
    for dtype in DTYPES:
        mirror.send_array(source := make((3, 5), dtype))
        got = mirror.recv_array()
        assert (got.dtype.name, got.shape, bits(got)) == (dtype, (3, 5), bits(source))


def test_array_lands_in_a_target_of_any_strides(mirror, make, large):
    for rows in 3, large // 2400:
        sources = make((rows, 200), "bfloat16"), make((200, rows), "bfloat16").T
        for source in sources:
            wide = make((rows, 400), "bfloat16", 1)
            between = bits(wide[:, 1::2])
            dense = make((rows, 200), "bfloat16", 1), make((200, rows), "bfloat16", 1).T
            for target in *dense, wide[:, ::2]:
                mirror.send_array(source)
                assert mirror.recv_array(into=target) is target
                assert bits(target) == bits(source)
            assert bits(wide[:, 1::2]) == between


def test_array_that_differs_stays_queued_and_writes_nothing(mirror, make, large):
    for rows in 2, large // 64:
        mirror.send_array(source := make((rows, 4)))
        for shape, dtype, word in ((4, rows), "float32", "shape"), ((rows, 4), "int32", "dtype"):
            before = bits(target := make(shape, dtype, 1))
            with pytest.raises(ValueError, match=f"{word}.*still queued"):
                mirror.recv_array(into=target)
            assert bits(target) == before
        assert bits(mirror.recv_array(into=make((rows, 4), seed=1))) == bits(source)


def test_empty_and_scalar_arrays_land(mirror, make):
    for shape in (), (0,), (3, 0):
        mirror.send_array(source := make(shape))
        assert bits(mirror.recv_array(into=make(shape, seed=1))) == bits(source)
