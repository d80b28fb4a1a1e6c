"""The faults of tests/faults that the contract suite does not reach, over RDMA."""

import contextlib
import gc
import os
import resource
import time

import pytest

import ferrule
from ferrule._protocol.handshake import decode_note
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._transports.rdma.manager import DEVICE_CHECK_INTERVAL
from ferrule.compat import verbs
from tests.faults import interrupting, kit
from tests.faults.by_hand import RawHandshake, dial
from tests.faults.kit import PATIENCE, KiB, MiB, background, error_of, payload
from tests.faults.puppet import Puppet
from tests.rdma.guest.support import A, connect_to, netem, pair

ADDRESS = f"rdma://{A}:0"


@pytest.fixture(autouse=True)
def bystanders():
    with pair(peer_timeout=PATIENCE) as ends:
        yield
        kit.round_trip(*ends, 100 * KiB)


@pytest.fixture(scope="module")
def puppets():
    with Puppet() as receiver, Puppet() as sender:
        yield receiver, sender


@pytest.mark.parametrize("way", [interrupting.by_ctrl_c, interrupting.by_task_cancel])
def test_no_message_is_lost_repeated_torn_or_reordered(way, puppets):
    sizes = [8, 4 * KiB, 64 * KiB, 64 * KiB + 1, 300 * KiB] * 2
    interrupting.assert_nothing_is_lost(way, *puppets, "rdma", sizes, ADDRESS)


def test_flood_stays_within_max_buffered():
    with pair(max_buffered=256 * KiB) as (client, server):
        sends = [client.isend(payload(number, 20 * KiB)) for number in range(40)]
        kit.eventually(lambda: server.stats()["bytes_buffered"] > 230 * KiB)
        assert type(error_of(sends[-1].wait, timeout=0.3)) is TimeoutError
        assert server.stats()["bytes_buffered"] <= 256 * KiB
        assert [kit.number_of(server.recv(timeout=PATIENCE)) for _ in sends] == list(range(40))


def test_abort_that_crosses_a_close_ends_both():
    with pair() as (client, server):
        for end in client, server:
            for number in range(3):
                end.isend(payload(number, 200 * KiB))
        closing = background(error_of, client.close, timeout=PATIENCE)
        server.abort()
        assert type(closing.result(PATIENCE)) in (type(None), ferrule.PeerLost)
        numbers = []
        while not error_of(lambda: numbers.append(kit.number_of(client.recv(timeout=PATIENCE)))):
            pass
        assert numbers == [0, 1, 2][: len(numbers)]


def test_link_goes_only_to_the_client_that_proved_the_secret():
    def begin():
        handshake = RawHandshake(stack.enter_context(dial(listener.address)))
        handshake.begin("rdma", b"word")
        return handshake

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(ferrule.listen((A, 0), secret="word"))
        handshake, other = begin(), begin()
        listening = A, int.from_bytes(decode_note(handshake.hear()[1])[1][:2], "big")

        def visit(token):
            return verbs.connect(listening, private_data=FerruleHeader(9, 9).pack(token[:16]))

        for token in bytes(16), other.codec.token(b"client rdma"):
            assert type(error_of(visit, token)) is ferrule.Rejected
        visit(handshake.codec.token(b"client rdma")).abort()


def test_connection_that_is_collected_in_mid_transfer_delivers_and_closes():
    with ferrule.listen(ADDRESS) as listener:  # `pair` would keep the client alive
        client, server = connect_to(listener)
    cycle = [client, client.isend(payload(1, MiB)), client.expose(bytes(8))]
    cycle.append(cycle)
    del client, cycle
    gc.collect()
    assert kit.number_of(server.recv(timeout=PATIENCE)) == 1
    assert type(error_of(server.recv, timeout=PATIENCE)) is ferrule.Closed


def test_network_that_goes_in_mid_transfer_is_noticed_by_both_sides():
    with pair(peer_timeout=2) as (client, server):
        transfer = (
            client.isend(bytes(48 * MiB)),
            server.irecv_into(buffer := bytearray(b"x") * 48 * MiB),
        )
        kit.eventually(lambda: buffer[0] == 0)
        with netem("loss 100%", "veth0", "veth1"):
            cut, used = time.monotonic(), time.thread_time()
            for operation in reversed(transfer):  # the receiver first, which has reads in flight
                assert type(error_of(operation.wait, timeout=PATIENCE)) is ferrule.PeerLost
            waited = time.monotonic() - cut
            assert waited < PATIENCE / 2
            assert time.thread_time() - used < max(waited, 1) / 3, "it polled for the lost reads"


def test_running_out_of_descriptors_is_not_taken_for_a_removed_device():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        assert error_of(os.dup, 0)
        time.sleep(1.5 * DEVICE_CHECK_INTERVAL)  # which the bystanders have to survive
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
