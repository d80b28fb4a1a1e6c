"""Nodes over RDMA, with the handshake through the connection manager or over TCP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from tests.rdma.guest.support import PATIENCE, A, B, eventually, kernel_resources

each_handshake = pytest.mark.parametrize(
    ("scheme", "options"),
    [("rdma://", {}), ("", {"transports": ["rdma"], "secret": b"ours"})],
    ids=["rdma", "tcp"],
)


def assert_joined(near, far):
    assert near.transport == far.transport == "rdma"
    for sender, receiver in [(near, far), (far, near)]:
        sender.send(b"hello")
        assert receiver.recv(timeout=PATIENCE) == b"hello"


@each_handshake
def test_nodes_that_dial_at_once_keep_one_pair_of_queue_pairs(scheme, options):
    with (
        ferrule.Node(f"{scheme}{A}:0", **options) as one,
        ferrule.Node(f"{scheme}{B}:0", **options) as other,
        ThreadPoolExecutor() as pool,
    ):
        idle = kernel_resources()["qp"]
        for closer in range(2):
            dials = pool.submit(one.connect, other.address), pool.submit(other.connect, one.address)
            ends = [dial.result(PATIENCE) for dial in dials]
            assert_joined(*ends)
            eventually(lambda: kernel_resources()["qp"] <= idle + 2)
            ends[closer].close()
            with pytest.raises(ferrule.Closed):
                ends[1 - closer].recv(timeout=PATIENCE)


def test_a_node_dials_itself_and_rejects_what_is_not_a_node():
    with ferrule.Node(f"rdma://{A}:0") as node:
        assert_joined(node.connect(node.address), node.accept(timeout=PATIENCE))
        with pytest.raises(ferrule.Rejected) as caught:
            ferrule.connect(node.address)
        assert caught.value.private_data == b"this is a node; dial it from a Node"
