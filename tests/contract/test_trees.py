import gc

import numpy as np
import pytest

import ferrule
from tests.contract.fronts import outcome, payload
from tests.contract.values import array, bits, until


def model(make, size, seed=0):
    """Of about `size` bytes."""
    rows = max(size // 1000, 1)
    return {
        "embedding": make((rows, 250), "bfloat16", seed),
        "layers": [
            {"weight": make((rows, 60), "float32", seed + n), "scale": make((3,), "int8", seed + n)}
            for n in (1, 2)
        ],
        7: (make((), "float64", seed), make((0, 2)), make((5,), "float8_e5m2", seed)),
        "plain": [None, True, seed, 2**70, 0.5, "é", payload(5000, seed)],
    }


def contents(tree):
    if isinstance(tree, dict):
        return {key: contents(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(contents, tree))
    return (type(tree), tree.dtype, tree.shape, bits(tree)) if hasattr(tree, "shape") else tree


def test_tree_of_any_size_arrives_new_or_in_place(mirror, make, large):
    for size in 0, 50_000, 500_000, large // 2:
        sent, target = model(make, size), model(make, size, 5)
        mirror.send_tree(sent)
        assert contents(mirror.recv_tree()) == contents(sent)
        mirror.isend_tree(sent).wait()
        got = mirror.recv_tree(into=target)
        assert contents(got) == contents(sent)
        assert got["layers"][1]["weight"] is target["layers"][1]["weight"]
        operation = mirror.irecv_tree()
        mirror.send_tree(sent)
        assert contents(operation.wait()) == contents(sent)


def test_tree_without_arrays_arrives(mirror):
    for tree in None, {}, [], (), 3, "x" * 100_000, {"a": [(), {}]}:
        mirror.send_tree(tree)
        assert mirror.recv_tree() == tree
        mirror.send_tree(tree)
        assert mirror.recv_tree(into=tree) == tree


def test_tree_and_description_above_max_buffered_arrive(connect, remote):
    connection = connect(max_buffered=1 << 16)
    sent, target = ({f"{n:0300}": array((500,), seed=n + s) for n in range(400)} for s in (0, 1))

    @remote.start
    def _(connection):
        parts = connection.recv_parts()
        connection.send_parts(parts)
        connection.send_parts(parts)

    connection.send_tree(sent)
    with pytest.raises(ValueError, match="still queued"):
        connection.recv_tree(into={})
    assert contents(connection.recv_tree(into=target)) == contents(sent)
    assert contents(connection.recv_tree()) == contents(sent)


def test_strided_leaves_land_and_spare_what_lies_between(mirror, make, large):
    for rows in 4, large // 3000:
        sent = [make((rows, 200))[:, ::2], make((100, rows), seed=1).T, make((rows, 100), seed=2)]
        fused = make((rows, 300), seed=3)
        target = [make((100, rows), seed=4).T, fused[:, :100], fused[:, 200:]]
        between = bits(fused[:, 100:200])
        mirror.send_tree(sent)
        mirror.recv_tree(into=target)
        assert contents(target) == contents(sent)
        assert bits(fused[:, 100:200]) == between


def test_tied_leaves_travel_once(mirror, make):
    weight = make((300, 100))
    mirror.send_tree(sent := {"in": weight, "out": weight[:]})
    assert 120_000 < mirror.probe().size < 121_000
    got = mirror.recv_tree()
    assert np.shares_memory(np.asarray(got["in"]), np.asarray(got["out"]))
    tied, first, second = (make((300, 100), seed=seed) for seed in (1, 2, 3))
    for target in {"in": tied, "out": tied[:]}, {"in": first, "out": second}:
        mirror.send_tree(sent)
        mirror.recv_tree(into=target)
        assert contents(target) == contents(sent)
    mirror.send_tree({"in": first, "out": second})
    with pytest.raises(ValueError, match="tied"):
        mirror.recv_tree(into=sent)
    assert bits(mirror.recv_tree()["out"]) == bits(second)


def test_tree_that_differs_stays_queued_and_writes_nothing(mirror, make, large):
    for size in 0, large // 8:
        mirror.send_tree(sent := model(make, size))
        for change, path in (
            (lambda tree: tree["layers"][1].update(scale=make((4,), "int8")), r"\[1\]\['scale'\]"),
            (lambda tree: tree["layers"][0].update(scale=make((3,), "uint8")), "scale.*dtype"),
            (lambda tree: tree.pop(7), r"\[7\]"),
            (lambda tree: tree.update(extra=make((1,))), "extra"),
            (lambda tree: tree["layers"].pop(), "layers"),
        ):
            change(target := model(make, size, 5))
            before = contents(target)
            with pytest.raises(ValueError, match=f"{path}.*still queued"):
                mirror.recv_tree(into=target)
            with pytest.raises(ValueError, match=f"{path}.*still queued"):
                mirror.irecv_tree(into=target).wait()
            assert contents(target) == before
        assert contents(mirror.recv_tree(into=model(make, size, 5))) == contents(sent)


def test_other_message_stays_queued(mirror, large):
    for message in b"", b"plain", payload(large // 4):
        mirror.send(message)
        for into in None, [array((2,))]:
            with pytest.raises(ValueError, match="not a tree"):
                mirror.recv_tree(into=into)
        assert mirror.recv() == message


def test_bad_leaf_is_named_and_nothing_is_sent(mirror):
    with pytest.raises(TypeError, match=r"\['a'\]\[1\].*set"):
        mirror.send_tree({"a": [array((2,)), {1}]})
    with pytest.raises(TypeError, match=r"\['a'\].*writable"):
        mirror.irecv_tree(into={"a": np.frombuffer(bytes(8))})
    assert mirror.stats()["messages_sent"] == 0


def test_receive_that_is_stopped_midway_loses_nothing_and_lets_go(mirror, large):
    """Timeouts grow from nothing until one is enough, so they strike at every stage."""
    sent, abandoned = model(array, large // 2), []
    for cancels in False, True:
        mirror.send_tree(sent)
        mirror.probe()
        for timeout in 0, *(0.0002 * 4**step for step in range(11)):
            target = model(array, large // 2, 5)
            if cancels:
                operation = mirror.irecv_tree(into=target)
                outcome(operation.wait, timeout=timeout)
                got = "TimeoutError" if operation.cancel() else operation.wait()
            else:
                got = outcome(mirror.recv_tree, into=target, timeout=timeout)
            if got != "TimeoutError":
                break
            abandoned.append(target["embedding"].view("u1"))
            abandoned[-1][:] = 0
        assert contents(got) == contents(sent)
    assert not any(memory.any() for memory in abandoned)
    assert outcome(mirror.probe, timeout=0) == "TimeoutError"


def test_cancelled_send_is_never_received(connect, remote, large):
    connection, tree = connect(max_buffered=1 << 16), model(array, large // 4)
    assert connection.isend_tree(tree).cancel()
    assert outcome(connection.send_tree, tree, timeout=0.05) == "TimeoutError"
    connection.send_tree("next")
    connection.flush()
    assert remote.call(lambda connection: connection.recv_tree()) == "next"


def test_dropped_receive_leaves_its_message_and_its_target(mirror, large):
    for size in 0, large // 4:
        sent, target = model(array, size), model(array, size, 5)
        before = contents(target)
        mirror.irecv_tree(into=target)
        mirror.irecv_tree()
        gc.collect()
        mirror.send_tree(sent)
        assert contents(mirror.recv_tree()) == contents(sent)
        assert contents(target) == before


def test_receive_that_nobody_waits_for_lands(connect, remote, large):
    connection, count = connect(max_buffered=1 << 16), large // 16
    target = {"weight": np.zeros(count, "i4")}
    operations = connection.irecv_tree(into=target), connection.irecv_tree()

    @remote.call
    def _(connection):
        import numpy as np

        for value in 1, 2:
            connection.send_tree({"weight": np.full(count, value, "i4")}, timeout=60)

    until(lambda: target["weight"].all())
    assert [set(operation.wait()["weight"][::999]) for operation in operations] == [{1}, {2}]


@pytest.mark.parametrize("ending", ["cancel", "death"])
def test_tree_above_max_buffered_is_cut_off_once_it_begins_to_land(connect, remote, large, ending):
    """A broadcast is slow to send and needs its sender, but the whole may still get here first."""
    connection, target = connect(max_buffered=1 << 16), np.zeros(large, "u1")
    operation = connection.irecv_tree(into=[target])

    @remote.start
    def _(connection, state):
        import numpy as np

        state["sending"] = connection.isend_tree([np.broadcast_to(np.uint8(1), large)])

    until(lambda: target[0])
    if ending == "death":
        remote.kill()
        assert outcome(operation.wait) == "PeerLost" or target.all()
        assert target.max() == 1
    elif operation.cancel():
        target[:] = 2
        assert connection.recv_tree(into=[np.zeros(large, "u1")])[0].all()
        assert target.min() == 2
    else:
        assert operation.wait()[0].all()


def test_parts_land_each_in_its_own_buffer(mirror, make, large):
    for size in 10, large // 4:
        parts = [payload(size), b"", payload(8, 1)]
        buffers = [bytearray(size + 3), bytearray(2), make((2,)), bytearray(1)]
        mirror.send_parts(parts)
        assert mirror.recv_parts_into(iter(buffers)) == [size, 0, 8]
        buffers[2] = bits(buffers[2])
        assert buffers == [parts[0] + bytes(3), bytes(2), parts[2], bytes(1)]
    mirror.send_parts([])
    assert mirror.recv_parts_into([]) == []


def test_parts_that_do_not_fit_stay_queued_and_write_nothing(mirror, large):
    for size in 10, large // 4:
        mirror.send_parts(parts := [b"head", payload(size)])
        head = bytearray(4)
        with pytest.raises(ValueError, match="2 parts"):
            mirror.recv_parts_into([head])
        with pytest.raises(ferrule.BufferTooSmall, match="part 1") as caught:
            mirror.recv_parts_into([head, bytearray(size - 1)])
        with pytest.raises(TypeError, match="writable"):
            mirror.recv_parts_into([head, bytes(size)])
        assert (caught.value.size, head) == (size, bytes(4))
        head.clear()  # which raises while the buffer is held
        assert mirror.recv_parts() == parts
