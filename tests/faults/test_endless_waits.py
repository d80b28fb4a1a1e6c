"""Waits that nothing would ever end, end."""

import mmap
import signal
import tempfile
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background, connect_to, error_of
from tests.faults.stalled import stall_every_kind_of_call


def truncated_mapping(size, kept):
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        mapping = mmap.mmap(file.fileno(), size)
        file.truncate(kept)
    return mapping


@pytest.mark.parametrize("size", [100, 20_000, 8 * MiB])
def test_mapping_of_a_truncated_file_is_refused(front_name, transport, size, lasting_peer):
    def run(my):
        client, server = kit.pair(kit.front_named(front_name), transport)
        mapping = truncated_mapping(size, size // 8192 * 4096)
        key = server.expose(bytearray(size), writable=True).key
        errors = [
            error_of(client.send, mapping, timeout=10),
            error_of(client.send, memoryview(mapping)[1:], timeout=10),
            error_of(client.send_many, [mapping], timeout=10),
            error_of(client.send_parts, [b"head", mapping], timeout=10),
            error_of(client.recv_into, mapping, timeout=10),
            error_of(client.put, key, mapping, timeout=10),
            error_of(client.expose, mapping),
        ]
        kit.round_trip(client, server)
        return errors

    assert all("truncated" in str(error) for error in lasting_peer.call(run))


def test_file_that_is_truncated_under_a_waiting_send_ends_it(transport, peer):
    def run(my):
        client, server = kit.pair(ferrule, transport, max_buffered=0)
        with tempfile.TemporaryFile() as file:
            file.truncate(8 * MiB)
            send = client.isend(mmap.mmap(file.fileno(), 0))
            file.truncate(MiB)
        return error_of(server.recv, timeout=10), error_of(send.wait, timeout=10)

    received, sent = peer.call(run)
    assert type(received) is ferrule.PeerLost
    assert "truncated" in str(sent)


def test_send_may_be_cancelled_after_its_file_was_truncated(transport, peer, lasting_peer):
    def start_and_cancel(my):
        with tempfile.TemporaryFile() as file:
            file.truncate(32 * MiB)
            send = my.connection.isend(mmap.mmap(file.fileno(), 0))
            time.sleep(0.1)
            file.truncate(0)
        send.cancel()
        return error_of(send.wait, timeout=0)

    address = peer.call(kit.listen_in, transport)
    peer.start(kit.accept_in)
    lasting_peer.call(lambda my: setattr(my, "connection", ferrule.connect(address)))
    peer.result()
    peer.stop()
    assert isinstance(lasting_peer.call(start_and_cancel), ferrule.Error)


@pytest.mark.parametrize("pending", ["every kind of call", "flush", "get"])
def test_no_call_outlasts_a_close_while_the_peer_is_stopped(front, transport, peer, pending):
    connection = connect_to(peer, front, transport)
    if pending == "every kind of call":
        calls = stall_every_kind_of_call(connection, peer)
    else:
        peer.stop()
        arguments = (bytes(16), bytearray(8)) if pending == "get" else ()
        calls = {pending: background(getattr(connection, pending), *arguments)}
    time.sleep(0.1)
    error_of(connection.close, timeout=0.1)
    for name, call in calls.items():
        # Over shared memory an access needs nothing of the peer.
        assert type(call.exception(5)) is ferrule.Closed or name in ("get", "put", "iget", "iput")


@pytest.mark.parametrize("outer", ["recv", "recv_into", "irecv", "probe"])
@pytest.mark.parametrize("size", [5, MiB])
def test_signal_handler_that_receives_on_the_same_tag(transport, outer, size, lasting_peer):
    """It is served, or told that it cannot be. Either way no message is lost."""

    def run(my):
        def handle(*_):
            for number in range(2):
                server.isend(kit.payload(number, size))
            try:
                got.append(client.recv(timeout=10))
            except RuntimeError as error:
                assert "signal handler" in str(error)

        client, server = kit.pair(ferrule, transport)
        got, buffer = [], bytearray(size)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        if outer == "recv_into":
            got.append(buffer[: client.recv_into(buffer, timeout=PATIENCE)])
        elif outer == "probe":
            client.probe(timeout=PATIENCE)
        else:
            got.append(client.recv() if outer == "recv" else client.irecv().wait())
        got += [client.recv(timeout=10) for _ in range(2 - len(got))]
        return sorted(got) == [kit.payload(number, size) for number in range(2)]

    assert lasting_peer.call(run)
