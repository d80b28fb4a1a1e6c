import numpy as np
import pytest

import ferrule
from ferrule._base.gpu.arrays import RING_SIZE
from tests.gpu.values import LARGE, LITTLE_CREDIT, RING, noise, same


@pytest.mark.parametrize("options", [{}, LITTLE_CREDIT], ids=["credit", "rendezvous"])
def test_either_end_may_be_on_a_device(gpu, connect, options):
    near, far = connect(**options)
    for size in 0, 1, 70_000, RING, LARGE:
        values = noise(size, seed=size)
        receiving = far.irecv()
        near.send(gpu.put(values))
        assert receiving.wait() == values.tobytes()
        for source in values, gpu.put(values):
            target = gpu.put(np.zeros(size + 3, "u1"))
            sending = far.isend(source)
            assert near.recv_into(target) == size
            sending.wait()
            assert gpu.get(target).tobytes() == values.tobytes() + bytes(3)


def test_a_ring_of_full_size(gpu, connect, monkeypatch):
    monkeypatch.setattr("ferrule._base.gpu.arrays.RING_SIZE", RING_SIZE)
    near, far = connect()
    values = noise(RING_SIZE + LARGE)
    target = gpu.put(np.zeros_like(values))
    receiving = far.irecv_into(target)
    near.send(gpu.put(values))
    assert receiving.wait() == len(values) and same(gpu.get(target), values)


def test_a_message_that_came_first_is_copied_from_its_queue(gpu, connect):
    near, far = connect()
    values, target = noise(LARGE), gpu.put(np.zeros(LARGE, "u1"))
    far.send(values)
    far.flush()
    with pytest.raises(ferrule.BufferTooSmall):
        near.recv_into(target[1:])
    assert near.recv_into(target, timeout=0) == LARGE
    assert same(gpu.get(target), values)


def test_a_send_follows_the_work_on_the_current_stream(gpu, connect):
    near, far = connect()
    values = noise(LARGE)
    with gpu.new_stream():
        source, later = gpu.put(np.zeros(LARGE, "u1")), gpu.put(values)
        gpu.delay()
        source[...] = later
        near.send(source)
    assert far.recv() == values.tobytes()


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_receive_follows_the_work_on_the_current_stream(gpu, connect, size):
    near, far = connect()
    values = noise(size)
    with gpu.new_stream():
        target, earlier = gpu.put(np.zeros(size, "u1")), gpu.put(noise(size, seed=1))
        gpu.delay()
        target[...] = earlier
        receiving = near.irecv_into(target)
        far.send(values)
        assert receiving.wait() == size
        assert same(gpu.get(target), values)


def test_messages_of_one_tag_keep_their_order(gpu, connect):
    near, far = connect()
    messages = [noise(size, seed=size) for size in (5, LARGE, 6, 7, 8)]
    near.send_many([gpu.put(each) if index % 2 else each for index, each in enumerate(messages)])
    sends = [near.isend(gpu.put(messages[1])), near.isend(b"after")]
    assert [far.recv() for _ in range(7)] == [*map(bytes, messages), bytes(messages[1]), b"after"]
    assert [send.wait() for send in sends] == [None, None]


def test_parts_may_be_on_the_host_and_on_a_device(gpu, connect):
    near, far = connect()
    large, small = noise(LARGE), noise(9)
    targets = [bytearray(8), gpu.put(np.zeros(LARGE + 1, "u1")), gpu.put(np.zeros(9, "u1"))]
    near.send_parts([b"head", gpu.put(large), small])
    assert far.recv_parts_into(targets) == [4, LARGE, 9]
    assert targets[0] == b"head" + bytes(4)
    assert [gpu.get(each).tobytes() for each in targets[1:]] == [bytes(large) + b"\0", bytes(small)]


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a.T, lambda a: a[::2, 3:], lambda a: a[:, 5], lambda a: a[:0]],
    ids=["whole", "transposed", "strided", "column", "empty"],
)
def test_arrays_of_any_strides(gpu, connect, view):
    near, far = connect(**LITTLE_CREDIT)
    values, expected = noise((1201, 1003), "f4"), np.zeros((1201, 1003), "f4")
    receiving = far.irecv()
    near.send(view(gpu.put(values)))
    assert receiving.wait() == view(values).tobytes()

    near, far = connect()
    near.send_array(view(gpu.put(values)))
    assert same(far.recv_array(), view(values))
    for source in view(values), np.array(view(values), order="C"):
        whole = gpu.put(np.zeros_like(values))
        target = view(whole)
        far.send_array(source)
        assert near.recv_array(into=target) is target
        view(expected)[...] = source
        assert same(gpu.get(whole), expected)


def test_a_target_that_will_not_do_is_refused(gpu, connect):
    near, far = connect()
    target = gpu.put(np.zeros((4, 4), "f4"))
    far.send_array(np.ones(3))
    with pytest.raises(ValueError, match="contiguous"):
        near.recv_into(target.T)
    with pytest.raises(ValueError, match="shape"):
        near.recv_array(into=target)
    with pytest.raises(ValueError, match="shares some of its memory"):
        near.recv_tree(into=[target[:, :2], target[:, 1:]])
    assert same(near.recv_array(), np.ones(3))


@pytest.mark.parametrize("options", [{}, LITTLE_CREDIT], ids=["credit", "rendezvous"])
def test_trees_mix_devices_and_keep_ties(gpu, connect, options):
    near, far = connect(**options)
    large, small = noise((LARGE // 4, 2), "i2"), noise(3, "f8")
    tied = gpu.put(large)
    tree = {"step": 7, "a": tied, "b": tied[:], "c": tied[:], "d": small, "e": gpu.put(small)}
    into = {
        "step": None,
        "a": gpu.put(np.zeros_like(large)),
        "b": gpu.put(np.zeros(large.shape[::-1], "i2")).T,
        "c": np.zeros_like(large),
        "d": gpu.put(np.zeros(3)),
        "e": np.zeros(3),
    }
    receiving = near.irecv_tree(into=into)
    far.send_tree(tree)
    assert receiving.wait()["step"] == 7
    assert far.stats()["bytes_sent"] < large.nbytes + 1000
    assert same(gpu.get(into["a"]), large) and same(gpu.get(into["b"]), large)
    assert same(into["c"], large) and same(gpu.get(into["d"]), small) and same(into["e"], small)

    receiving = far.irecv_tree()
    near.send_tree(tree)
    assert same(np.asarray(receiving.wait()["b"]), large)  # which only host memory allows


def test_receives_that_are_cancelled_at_any_point_lose_nothing(gpu, connect):
    near, far = connect(**LITTLE_CREDIT)
    for attempt in range(0, 8, 2):
        values, target = noise(3 * LARGE, seed=attempt), gpu.put(np.zeros(3 * LARGE, "u1"))
        sending = far.isend(values)
        try:
            near.recv_into(target, timeout=attempt * 1e-3)
        except TimeoutError:
            assert near.recv() == values.tobytes()
        else:
            assert same(gpu.get(target), values)
        sending.wait()


def test_what_only_pytorch_has(torch_gpu, connect):
    import torch

    near, far = connect()
    device = torch_gpu.device
    model = torch.nn.Linear(3, 2, device=device, dtype=torch.bfloat16)
    with torch.inference_mode():
        served = torch.nn.Linear(3, 2, device=device, dtype=torch.bfloat16)
    near.send_tree(dict(model.named_parameters()))
    far.recv_tree(into=served.state_dict())
    assert torch.equal(served.weight, model.weight) and torch.equal(served.bias, model.bias)

    for value in torch.tensor(1 + 2j).to(device).conj(), torch.tensor([True]).to(device).expand(5):
        near.send_tree(value)
        assert torch.equal(far.recv_tree(), value.cpu())

    loss = (model.weight * model.weight).sum()
    far.send(served.weight)
    near.recv_into(model.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(TypeError, match="to_dense"):
        near.send(torch.eye(2, device=device).to_sparse())
