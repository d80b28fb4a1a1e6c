"""Runs the real XRC bindings, in a process that has tests/peers/xrc_on_rc.c preloaded."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import ferrule
from ferrule.compat import libfabric
from ferrule.compat.libfabric._xrc import inboxes
from tests.rdma import xrc_checks
from tests.rdma.guest.support import PATIENCE, A, B, eventually, kernel_resources

OPTIONS = {"xrc": True, "handshake_timeout": PATIENCE, "receive_depth": 4}


@contextlib.contextmanager
def pairs():
    def pair():
        options = {"source": B, "private_data": str.encode, "timeout": PATIENCE, **OPTIONS}
        dialing = pool.submit(libfabric.connect, listener.address, **options)
        server = stack.enter_context(listener.accept(timeout=PATIENCE))
        assert server.private_data == b"rxe1"
        return stack.enter_context(dialing.result()), server

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        listener = stack.enter_context(libfabric.listen((A, 0), **OPTIONS))
        yield pair
    eventually(lambda: kernel_resources()["srq"] == queues_before)


def messages_cross_shared_queue_pairs():
    with pairs() as pair:
        first = pair()
        xrc_checks.exchange(*first)
        xrc_checks.share_and_outlive(first, pair())


def send_to_a_closed_connection_reaches_no_other():
    with pairs() as pair:
        pair()  # which keeps the queue pairs
        old_client, old_server = pair()
        old_server.close()
        time.sleep(1.5 * inboxes.SWEEP_INTERVAL)
        newer = pair()
        assert old_client.xrc_numbers().peer_queue not in [end.xrc_numbers().queue for end in newer]
        old_client.send(b"for the closed one")
        assert type(first_of(old_client, PATIENCE)) is ferrule.PeerLost
        assert not any(isinstance(first_of(end, 0), bytearray) for end in newer)


def closed_connections_do_not_pile_up_behind_one_that_lasts():
    inboxes.MAX_KEPT = 2
    with pairs() as pair:
        lasting = pair()
        for _ in range(4):
            for end in pair():
                end.close()
        eventually(lambda: kernel_resources()["srq"] == queues_before + 2 * (1 + inboxes.MAX_KEPT))
        xrc_checks.exchange(*lasting)


def first_of(connection, timeout):
    try:
        return connection.recv(timeout=timeout)
    except OSError as error:
        return error


if __name__ == "__main__":
    queues_before = kernel_resources()["srq"]
    messages_cross_shared_queue_pairs()
    send_to_a_closed_connection_reaches_no_other()
    closed_connections_do_not_pile_up_behind_one_that_lasts()
