"""What only PyTorch has: parameters, autograd and modules."""

import importlib

import pytest

from tests.contract.conftest import WITH_TORCH
from tests.contract.values import bits, peak_growth, tensor

__test__ = WITH_TORCH


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def assert_autograd_notices(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameter_is_received_in_place_and_autograd_notices(mirror, torch):
    for send, receive in (
        (mirror.send, mirror.recv_into),
        (mirror.send, lambda weight: mirror.irecv_into(weight).wait()),
        (mirror.send, lambda weight: mirror.recv_parts_into([weight])),
        (mirror.send_array, lambda weight: mirror.recv_array(into=weight)),
        (mirror.send_tree, lambda weight: mirror.recv_tree(into=weight)),
        (mirror.send_tree, lambda weight: mirror.irecv_tree(into=weight.detach()).wait()),
    ):
        weight = torch.nn.Parameter(torch.ones(4))
        loss = (weight * weight).sum()
        send(torch.nn.Parameter(torch.arange(4.0)))
        receive(weight)
        assert weight.tolist() == [0, 1, 2, 3]
        assert (weight.is_leaf, weight.requires_grad) == (True, True)
        assert_autograd_notices(loss)


def test_sending_or_timing_out_leaves_a_graph_usable(mirror, torch):
    weight = torch.nn.Parameter(torch.ones(4))
    loss = (weight * weight).sum()
    for receive in mirror.recv_array, mirror.recv_tree:
        with pytest.raises(TimeoutError):
            receive(into=weight, timeout=0.01)
    with pytest.raises(TimeoutError):
        mirror.recv_into(weight, timeout=0.01)
    mirror.send_tree([weight, loss])
    with mirror.expose(weight), pytest.raises(ValueError, match="still queued"):
        mirror.recv_tree(into=weight)
    loss.backward()
    assert weight.grad.tolist() == [2] * 4


def test_autograd_notices_accesses_that_began_before_the_graph(connection, remote, torch):
    weight = torch.nn.Parameter(torch.ones(4))
    remote.call(lambda connection, state: state.update(region=connection.expose(bytes(16))))
    key = remote.call(lambda region: region.key)
    operation = connection.iget_many(key, [0], 16, into=[weight])
    loss = (weight * weight).sum()
    operation.wait()
    assert_autograd_notices(loss)

    with connection.expose(weight, writable=True) as region:
        key, loss = region.key, (weight * weight).sum()
        remote.call(lambda connection: connection.put(key, b"\1" * 16))
    assert_autograd_notices(loss)


def test_inference_tensor_is_written(mirror, torch):
    with torch.inference_mode():
        target = torch.zeros(3)
    mirror.send_tree({"x": torch.ones(3)})
    assert mirror.recv_tree(into={"x": target})["x"].tolist() == [1, 1, 1]


def language_model(torch, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).bfloat16()


def test_state_of_a_module_and_its_optimizer_arrives(mirror, torch):
    trained, loaded, updated = (language_model(torch, seed) for seed in range(3))
    optimizer, tokens = torch.optim.AdamW(trained.parameters()), torch.arange(10)
    trained(tokens).sum().backward()
    optimizer.step()

    mirror.send_tree({"model": trained.state_dict(), "optimizer": optimizer.state_dict()})
    got = mirror.recv_tree()
    loaded.load_state_dict(got["model"])
    torch.testing.assert_close(got["optimizer"]["state"], optimizer.state_dict()["state"])
    assert got["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    mirror.send_tree(trained.state_dict())
    mirror.recv_tree(into=updated.state_dict())
    outputs = [bits(model.eval()(tokens)) for model in (trained, loaded, updated)]
    assert outputs == outputs[:1] * 3


@pytest.mark.unsanitized
def test_model_lands_within_32_mib_of_its_own_memory(connection, remote, torch):
    """It is sent before the receive begins, and is larger than `max_buffered`."""
    shapes = [(1024, 1024)] * 40 + [(1024,)] * 200 + [(4096, 4096)]
    model = {
        str(name): torch.ones(shape, dtype=torch.bfloat16) for name, shape in enumerate(shapes)
    }
    model["0"] = model["0"].T

    @remote.start
    def _(connection, state):
        import ml_dtypes
        import numpy as np

        connection.recv()
        tree = {str(n): np.full(shape, n, ml_dtypes.bfloat16) for n, shape in enumerate(shapes)}
        connection.send_tree(tree)

    def receive():
        connection.send(b"go")
        connection.probe()
        connection.recv_tree(into=model)

    assert peak_growth(receive) < 32 << 20
    assert all((value == int(name)).all() for name, value in model.items())


def test_lazy_tensor_gives_its_values_or_the_remedy(mirror, torch):
    lazy = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    mirror.send_array(lazy)
    assert mirror.recv_array().tolist() == [-2, -4]
    for value, remedy in (torch.eye(2).to_sparse(), "to_dense"), (tensor((2,)).to("meta"), "meta"):
        for call in mirror.send, mirror.send_tree, mirror.expose, mirror.recv_into:
            with pytest.raises(TypeError, match=remedy):
                call(value)
    assert mirror.stats()["messages_sent"] == 1
